"""The columns that KTO's and a reward model's losses read."""

import pytest

from padless.config import ColumnsConfig, DataConfig
from padless.data.load import load_data
from padless.errors import UserError
from tests.chat.helpers import targets, turns


@pytest.fixture
def read(chat, tmp_path):
    def read(text, kind, scored=False, **columns):
        (path := tmp_path / "rows.csv").write_text(text)
        data = DataConfig("file", str(path), max_dropped=1, columns=ColumnsConfig(**columns))
        return load_data(data, chat, kind, 0, 512, scored)

    return read


def test_false_labels_are_kept_and_empty_replies_are_not(read, chat):
    data = read("Prompt;Completion;Label\nq;good;TRUE\nq;;TRUE\nr;bad;0\n", "labelled")
    assert [(targets(chat, each.sequences[0]), each.row["labels"]) for each in data.train] == [
        (["good<|end|>"], [True]),
        (["bad<|end|>"], [False]),
    ]
    assert "dropped 1 of 3 rows with no reply" in data.notes[-1]


def test_a_conversations_label_applies_to_its_last_reply(load, chat):
    (example,) = load([{"messages": turns("a", "b", "c", "d"), "label": False}], "labelled").train
    assert targets(chat, example.sequences[0]) == ["d<|end|>"]


@pytest.mark.parametrize(
    ("kind", "text", "values"),
    [
        ("labelled", "prompt,completion,label\nq,a,", "01"),
        ("pairs", "prompt,chosen,rejected,margin\nq,a,b,", "12"),
    ],
)
def test_labels_and_margins_are_in_the_fingerprint_and_a_bad_value_is_named(read, kind, text, values):
    first, second = (read(text + value, kind, scored=kind == "pairs").train.fingerprint for value in values)
    assert first != second
    with pytest.raises(UserError, match=r"line 2: .* not 'maybe'"):
        read(text + "maybe", kind, scored=kind == "pairs")


def test_a_margin_that_no_loss_would_read_is_refused(read):
    with pytest.raises(UserError, match="is for a reward model"):
        read("prompt,chosen,rejected,gap\nq,a,b,1", "pairs", margin="gap")
