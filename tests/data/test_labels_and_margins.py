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


def test_kto_data_keeps_rows_labelled_false_and_drops_empty_replies(read, chat):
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
def test_labels_and_margins_change_the_dataset_hash_and_invalid_ones_raise(read, kind, text, values):
    first, second = (read(text + value, kind, scored=kind == "pairs").train.fingerprint for value in values)
    assert first != second
    with pytest.raises(UserError, match=r"line 2: .* not 'maybe'"):
        read(text + "maybe", kind, scored=kind == "pairs")


def test_a_margin_column_is_refused_outside_reward_model_training(read):
    with pytest.raises(UserError, match="only when training a reward model"):
        read("prompt,chosen,rejected,gap\nq,a,b,1", "pairs", margin="gap")
