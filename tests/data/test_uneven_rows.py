"""Rows that differ from the first, hold more than text, or come from a run's own log."""

import json
import math

import pytest

from padless.chat.messages import to_messages
from padless.config import DataConfig
from padless.data.load import load_data
from padless.errors import UserError
from tests.chat.helpers import prompt_text, targets, turns
from tests.recipes.lab import write_rows

WHOLE = {"chosen": turns("Hi", "good"), "rejected": turns("Hi", "bad")}
TRANSCRIPTS = {side: f"\n\nHuman: Hi\n\nAssistant: {side}" for side in ("chosen", "rejected")}
PAIR = {"prompt": "Name a colour.", "chosen": "It is teal", "rejected": "It is four"}


def tokens(examples):
    return [[sequence.tokens.tolist() for sequence in example.sequences] for example in examples]


@pytest.mark.parametrize("kind", ["pairs", "replies", "prompts", "labelled"])
@pytest.mark.parametrize("bare", [WHOLE, TRANSCRIPTS, TRANSCRIPTS | {"prompt": None}])
def test_pairs_with_and_without_a_prompt_column_tokenise_the_same_in_any_row_order(load, chat, bare, kind):
    alone = [tokens(load([row], kind).train)[0] for row in (bare, PAIR)]
    assert "Name a colour." in chat.decode(alone[1][0]) and "Hi" in chat.decode(alone[0][0])
    assert tokens(load([bare, PAIR], kind).train) == alone
    assert tokens(load([PAIR, bare], kind).train) == alone[::-1]


def test_the_prompt_column_may_be_missing_only_where_chosen_and_rejected_are_whole_dialogues(load, chat):
    rows = [WHOLE, {"task": "Why?", "chosen": "So", "rejected": "No"}]
    assert "Why?" in prompt_text(chat, load(rows, "pairs", columns={"prompt": "task"}).train[1].sequences[0])
    with pytest.raises(UserError, match="line 2: The row has no prompt"):
        load([PAIR, {"chosen": "It is teal", "rejected": "It is four"}], "pairs")


def test_a_column_that_the_first_row_lacks_is_never_silently_ignored(load):
    data = load([{"prompt": "a"}, {"prompt": "b", "solution": "2"}], "prompts")
    assert [example.row["answer"] for example in data.train] == [None, "2"]
    rows = [{"prompt": "a", "answer": "1"}, {"prompt": "b", "answer": "2", "completion": "It is 2."}]
    with pytest.raises(UserError, match=r"line 2: This row has completion, .*ignore_columns=\[completion\]"):
        load(rows)
    assert len(load(rows, ignore_columns=["completion"]).train) == 2
    empty = rows[1] | {"completion": None}
    assert len(load([rows[0], empty]).train) == 2
    with pytest.raises(UserError, match="line 3: This row has completion"):
        load([rows[0], empty, rows[1]])


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "<image>Who is this?"}, "placeholder <image>"),
        ({"prompt": "Who is this?\n<image>"}, "placeholder <image>"),
        ({"prompt": "Who is this? <image_1>"}, "placeholder <image_1>"),
        ({"prompt": "Describe the photo.", "path": "1.png"}, "column path"),
        ({"prompt": "Is <image> a cat or a dog?", "file": "pets/1.JPG"}, "column file holds images"),
        ({"image_path": "pets/1.png"}, "column image_path"),
        ({"pictures": "['https://example.org/1.webp?s=2']"}, "column pictures"),
        ({"scan": {"bytes": None, "path": "1.tiff"}}, "column scan"),
        ({"clip": ["a.wav"]}, "column clip"),
    ],
)
def test_rows_about_an_image_stop_the_run(load, row, message):
    rows = [{"prompt": "q", "answer": "a"}, {"prompt": "Who is this?", "answer": "a"} | row]
    for kind in ("replies", "prompts"):
        with pytest.raises(UserError, match=f"line 2: .*{message}"):
            load(rows, kind)
    columns = list(row.keys() - {"prompt"})
    assert (
        len(load(rows, **({"ignore_columns": columns} if columns else {"strict_columns": False})).train) == 2
    )


def test_plain_text_that_needs_an_image_raises_but_a_mere_mention_of_a_tag_or_file_does_not(load):
    with pytest.raises(UserError, match="column image holds"):
        load([{"text": "A cat.", "image": "cat.png"}])
    rows = [
        {"prompt": "What does the <image> element do?", "image": math.nan},
        {"prompt": "Mend this:\n<image>\n<url>x</url>\n</image>"},
        {"prompt": "Convert cat.png to JPEG.", "file": "cat.png"},
    ]
    assert len(load([row | {"answer": "cat.jpg"} for row in rows]).train) == 3


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Explain:\ndocker run <image>"},
        {"prompt": "Write a function that returns List<Image>"},
        {"prompt": "<video> does not autoplay. Why?"},
        {"prompt": "Go on:\n```xml\n<channel>\n<image>\n```"},
        {"avatar_url": "https://example.org/a.png", "source": "episode_1.mp3"},
        {"prompt": "Which file is the largest?", "expected": "cat.png"},
        {"prompt": "How do I convert an image?", "rejected": "mv a.png a.jpg"},
    ],
    ids=str,
)
def test_code_markup_and_metadata_are_not_taken_for_pictures(load, row):
    assert len(load([{"prompt": "Sum this up.", "answer": "a"} | row]).train) == 1


def test_an_image_column_beside_a_plain_text_column_is_ignored(load):
    assert len(load([{"text": "A photo won.", "image_url": "a.jpg", "images": [None]}]).train) == 1


def reply(*parts):
    return to_messages([{"role": "assistant", "content": list(parts)}], "user", "messages")[0]


def test_content_blocks_are_converted_to_content_reasoning_and_tool_calls():
    call = {"name": "add", "arguments": {"a": 1}}
    expected = to_messages(
        {"role": "assistant", "content": "So.", "reasoning_content": "Hm.", "tool_calls": [call]}, "user", "x"
    )
    values = {"reasoning": "Hm.", "text": "So.", "tool_call": json.dumps(call)}
    assert [reply(*({"type": kind, "value": value} for kind, value in values.items()))] == expected
    use = {"type": "tool_use", "name": "add", "input": {"a": 1}}
    assert [reply({"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "So."}, use)] == expected
    result = {"type": "tool_result", "tool_use_id": "c1", "content": [{"type": "text", "text": "2"}]}
    assert to_messages({"role": "user", "content": [result]}, "user", "x") == [
        {"role": "tool", "content": "2", "tool_call_id": "c1"}
    ]


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ([{"type": "citation", "value": "x"}], "a part of type 'citation'"),
        ([{"type": "input_audio"}], "holds audio"),
        ([{"type": "text", "body": "x"}], "needs a string as its `text` or `value`"),
        ([{"type": "text", "text": "x"}, {"type": "reasoning", "text": "y"}], "in the order text, reasoning"),
    ],
)
def test_an_unsupported_content_block_raises_an_error_that_names_its_type(parts, message):
    with pytest.raises(UserError, match=message):
        reply(*parts)


def test_a_reply_with_a_loss_weight_of_0_is_masked_from_the_loss(load, chat):
    messages = [turn | {"loss_weight": float(turn["content"] == "d")} for turn in turns(*"abcd")]
    assert targets(chat, load([{"messages": messages}]).train[0].sequences[0]) == ["d<|end|>"]


def test_numbers_and_missing_values_from_pandas_are_read(load, chat, tmp_path):
    rows = [{"prompt": "q", "completion": "a", "label": label} for label in (-1.0, "-1.00", "+1", 1.0, -0.0)]
    assert [each.row["labels"][0] for each in load(rows, "labelled").train] == [
        False,
        False,
        True,
        True,
        False,
    ]
    missing = dict.fromkeys(("tools", "history", "chat_template_kwargs"), math.nan)
    pairs = [PAIR | missing | {"margin": margin} for margin in (math.nan, "NaN", None, 0.5)]
    data = DataConfig("file", str(write_rows(tmp_path / "pairs.jsonl", pairs)))
    assert [each.row["margin"] for each in load_data(data, chat, "pairs", 0, 512, True).train] == [
        0,
        0,
        0,
        0.5,
    ]
    assert len(load([PAIR, PAIR | {"rejected": math.nan}], "pairs", max_dropped=1).train) == 1


def logged(messages=None, replies=0, end="done", completion="x"):
    sample = {"step": 1, "index": 0, "prompt": "Go", "completion": completion, "answer": "7"}
    sample |= {"truncated": end != "done", "reward": 1.0, "parts": {}}
    episode = {"turns": replies, "end": end, "tool_calls": 0, "tool_errors": 0, "messages": messages}
    return sample | episode if messages else sample


def test_sft_on_a_logged_rl_episode_trains_only_on_the_generated_replies(load, chat):
    rows = [
        logged(completion="single"),
        logged(turns("Go", "left", "Wall.", "right", "You win."), 2),
        logged(turns("Example", "shown", "Go", "up", "Wall."), 1, "out_of_turns"),
        logged(turns("Go", "down", "Wall.", "and th"), 2, "cut_off"),
        logged(turns("Go", "and th"), 1, "cut_off"),
    ]
    data = load(rows)
    assert [targets(chat, each.sequences[0]) for each in data.train] == [
        [f"{text}<|end|>" for text in texts] for texts in (["single"], ["left", "right"], ["up"], ["down"])
    ]
    assert "dropped 1 of 5 rows of samples with no whole reply" in data.notes[-1]
    (labelled,) = load([rows[1] | {"label": True}], "labelled").train
    assert "Wall." in prompt_text(chat, labelled.sequences[0])
    with pytest.raises(UserError, match=r"Remove data\.columns\.prompt"):
        load(rows[1:], columns={"prompt": "messages"})


def test_a_truncated_completion_from_an_rl_log_is_dropped(load, chat):
    rows = [logged(completion="whole"), logged(end="cut_off", completion="and th")]
    assert [targets(chat, each.sequences[0]) for each in load(rows).train] == [["whole<|end|>"]]
    for settings in ({"columns": {"completion": "answer"}}, {"kind": "prompts"}, {"compat_version": 1}):
        assert len(load(rows, **settings).train) == 2
    with pytest.raises(UserError, match="no whole reply"):
        load(rows[1:])
