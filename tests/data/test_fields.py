"""Every column and message field is used, causes an error, or is listed in the summary."""

import copy
import io
import json

import pandas as pd
import pytest

from padless.chat.images import ChatImages
from padless.config import ColumnsConfig, DataConfig
from padless.data.dialogues import DialogueReader
from padless.data.images import RowImages
from padless.errors import UserError
from tests.chat.helpers import prompt_text, targets, turns


def make_reader(data, kind):
    return DialogueReader(data, kind, RowImages(data, ChatImages(), table=None), has_template=True)


def dialogue(row, kind="replies", **keys):
    return make_reader(DataConfig(**keys), kind).read(copy.deepcopy(row))


def reply(content, **fields):
    return {"role": "assistant", "content": content, **fields}


PAIR = {"prompt": turns("It's\nme"), "chosen": [reply("good")], "rejected": [reply('"bad"')]}


def sharegpt(messages):
    return [
        {"from": {"user": "human", "assistant": "gpt"}[m["role"]], "value": m["content"]} for m in messages
    ]


@pytest.mark.parametrize("spell", [repr, json.dumps, lambda messages: json.dumps(sharegpt(messages))])
def test_messages_serialised_as_a_string_are_parsed(load, spell):
    expected, row = (
        load([PAIR], "pairs").train.fingerprint,
        {key: spell(value) for key, value in PAIR.items()},
    )
    assert load(pd.DataFrame([row]).to_csv(), "pairs", name="a.csv").train.fingerprint == expected
    data = load([row], "pairs")
    assert data.train.fingerprint == expected
    assert "chosen holds messages written as a string in 1 rows" in "".join(data.notes)
    assert load([row], "prompts").train[0].prompt == PAIR["prompt"]


def test_messages_that_numpy_printed_are_parsed(load):
    messages = turns(*([{"type": "text", "text": text}] for text in ("it's array(1)} {", "a}\n {b")))
    text = pd.read_parquet(io.BytesIO(pd.DataFrame({"messages": [messages]}).to_parquet())).to_csv()
    assert "}\n {'role'" in text and "dtype=object" in text
    assert load(text, name="a.csv").train.fingerprint == load([{"messages": messages}]).train.fingerprint


@pytest.mark.parametrize(
    "text",
    [
        '[{"name":"Ann","role":"admin"}]',
        '[{"name":"Ann","role":"user"}]',
        '[{"from":"Rome","value":3}]',
        '{"role": "assistant", "content": "Hi"}',
        '[{"role":"user","content":"Hi"}] is a list',
    ],
)
def test_json_that_is_not_a_list_of_messages_stays_text(load, chat, text):
    data = load(pd.DataFrame([{"prompt": "q", "completion": text}]).to_csv(), name="a.csv")
    assert targets(chat, data.train[0].sequences[0]) == [text + "<|end|>"]
    assert dialogue({"prompt": "q", "completion": text}).replies == [[reply(text)]]


def test_a_damaged_string_of_messages_raises_and_is_not_read_as_text():
    with pytest.raises(UserError, match="completion looks like messages"):
        dialogue({"prompt": "q", "completion": repr([reply("a long reply")])[:-9]})


@pytest.mark.parametrize("kind", ["replies", "pairs", "prompts"])
def test_a_final_assistant_message_in_the_prompt_is_the_start_of_the_reply(kind):
    started = turns("Sky?", "The colour is")
    rows = {
        "replies": {"completion": " blue"},
        "pairs": {"chosen": " blue", "rejected": " red"},
        "prompts": {},
    }
    found = dialogue({"prompt": started} | rows[kind], kind)
    assert (found.continues, found.prompt, found.original_prompt) == (True, started, started)
    found = dialogue({"prompt": turns("Sky?", "")} | rows[kind], kind)
    assert (found.continues, found.prompt) == (False, turns("Sky?"))


def test_a_final_assistant_turn_in_messages_is_the_reply_and_not_part_of_the_prompt():
    whole = turns("Sky?", "Blue")
    for row, kind in [({}, "prompts"), ({"chosen": "Blue", "rejected": "Red"}, "pairs")]:
        found = dialogue({"messages": whole} | row, kind)
        assert (found.continues, found.prompt, found.replies[0]) == (False, whole[:1], whole[1:])


@pytest.mark.parametrize("history", [[["q1", "a1"]], "[('q1', 'a1')]", turns("q1", "a1")])
def test_alpacas_history_comes_before_the_prompt(load, chat, history):
    row = {"instruction": "q2", "input": "", "output": "a2", "history": history, "system": "s"}
    messages = [{"role": "system", "content": "s"}, *turns("q1", "a1", "q2", "a2")]
    assert load([row]).train.fingerprint == load([{"messages": messages}]).train.fingerprint
    asked = dialogue(row, "prompts", prompt_template="{prompt}?").prompt
    assert asked == [messages[0], *turns("q1", "a1", "q2?")]
    assert dialogue(row, ignore_columns=["history"]).prompt == [messages[0], *turns("q2")]


@pytest.mark.parametrize("mark", [{"loss": False}, {"train": False}, {"weight": "0"}, {"masked": True}])
def test_a_reply_flagged_as_not_for_training_is_masked_from_the_loss(load, chat, mark):
    messages = [*turns("q1"), reply("bad", **mark), *turns("q2"), reply("good", loss=True)]
    (sequence,) = load([{"messages": messages}]).train[0].sequences
    assert targets(chat, sequence) == ["good<|end|>"]
    assert "bad" in prompt_text(chat, sequence)


@pytest.mark.parametrize("kwargs", [{"enable_thinking": False}, '{"enable_thinking": false}'])
def test_chat_template_kwargs_are_read_from_a_rows_column(kwargs):
    row = {"messages": turns("q", "a"), "chat_template_kwargs": kwargs}
    assert dialogue(row).template_kwargs == {"enable_thinking": False}


def test_the_input_column_is_appended_to_the_prompt_exactly_once():
    assert dialogue({"prompt": "Do", "input": "this", "output": "a"}).prompt == turns("Do\n\nthis")
    assert dialogue({"prompt": "Add a", "input": "d", "output": "a"}).prompt == turns("Add a\n\nd")
    made = {"prompt": "Do: this", "instruction": "Do", "input": "this", "output": "a"}
    assert dialogue(made).prompt == turns("Do: this")


def test_the_first_row_decides_whether_prompts_already_contain_the_input_column():
    def prompts(*pairs, **keys):
        reader = make_reader(DataConfig(**keys), "replies")
        return [reader.read({"prompt": p, "input": i, "output": "a"}).prompt[0]["content"] for p, i in pairs]

    odd, shot = "Odd? Answer 0 or 1", "Like 'good morning to you' -> bonjour"
    rows = [(odd, "1"), (odd, "2"), (shot, "good morning to you"), ("Do: this", "this")]
    assert prompts(*rows) == [f"{prompt}\n\n{text}" for prompt, text in rows]
    assert prompts(rows[3], ("Do\nthat\nnow", "that")) == ["Do: this", "Do\nthat\nnow"]
    for unclear in ([rows[2]], [rows[3], rows[0]]):
        with pytest.raises(UserError, match=r"data.columns.input=input.*ignore_columns=\[input\]"):
            prompts(*unclear)
    assert prompts(rows[2], columns=ColumnsConfig(input="input")) == [f"{shot}\n\n{rows[2][1]}"]
    assert prompts(rows[2], strict_columns=False) == [shot]


SYSTEM = [{"role": "system", "content": "s"}]
CONTEXT = {"columns": ColumnsConfig(input="context")}


def whole(common):
    return {"chosen": [*common, reply("good")], "rejected": [*common, reply("bad")]}


@pytest.mark.parametrize("kind", ["pairs", "prompts"])
@pytest.mark.parametrize(
    ("common", "others", "keys", "prompt"),
    [
        (turns("q", "a", "r"), {"prompt": "q"}, {}, turns("q", "a", "r")),
        (turns("h", "i", "q"), {"prompt": "q", "history": [["h", "i"]]}, {}, turns("h", "i", "q")),
        (turns("q"), {"prompt": "q", "history": [["h", "i"]]}, {}, turns("h", "i", "q")),
        (turns("q"), {"prompt": "q", "context": "c"}, CONTEXT, turns("q\n\nc")),
        (turns("q"), {"context": "c"}, CONTEXT, turns("q\n\nc")),
        (turns("0 or 1"), {"instruction": "0 or 1", "input": "1"}, {}, turns("0 or 1\n\n1")),
        (turns("c. q"), {"instruction": "q", "input": "c"}, {}, turns("c. q")),
        (turns("q"), {"prompt": SYSTEM}, {}, SYSTEM + turns("q")),
        (turns("q"), {"prompt": SYSTEM + turns("q")}, {}, SYSTEM + turns("q")),
        (turns("q"), {"prompt": turns("h", "i")}, {}, turns("h", "i", "q")),
        (turns("q"), {"prompt": "other"}, {"ignore_columns": ["prompt"]}, turns("q")),
    ],
)
def test_pairs_of_whole_dialogues_get_a_missing_system_message_and_input_column_once(
    kind, common, others, keys, prompt
):
    found = dialogue(whole(common) | others, kind, **keys)
    assert (found.prompt, found.replies[0]) == (prompt, [reply("good")])


def test_the_chosen_column_supplies_the_reply_if_messages_end_without_one(load):
    row = {"conversations": sharegpt(turns("q")), "chosen": sharegpt([reply("good")])[0], "rejected": "bad"}
    assert load([row]).train.fingerprint == load([{"messages": turns("q", "good")}]).train.fingerprint
    found = dialogue({"messages": turns("q", "a", "r"), "chosen": "good", "rejected": "bad"})
    assert (found.prompt, found.replies) == (turns("q", "a", "r"), [[reply("good")]])
    both = turns("q", "a", "r", "good")
    assert dialogue(whole(both[:-1]) | {"prompt": "q", "messages": both}).replies == [both[1:]]


@pytest.mark.parametrize("kind", ["replies", "prompts"])
def test_a_context_column_that_is_missing_from_the_prompt_raises(load, chat, kind):
    rows = [{"question": "Who?", "context": text, "answer": "Ann"} for text in ("", "Ann ran.")]

    def asked(**keys):
        return prompt_text(chat, load(rows, kind, **keys).train[1].sequences[0]).split("\n", 1)[1]

    with pytest.raises(UserError, match=r"line 2: .*data.columns.input=context.*ignore_columns=\[context\]"):
        asked()
    assert asked(columns={"input": "context"}).startswith("Who?\n\nAnn ran.<|end|>")
    assert asked(prompt_template="{context} {prompt}").startswith("Ann ran. Who?<|end|>")
    assert asked(ignore_columns=["context"]) == asked(strict_columns=False)
    assert asked(strict_columns=False).startswith("Who?<|end|>")


@pytest.mark.parametrize("false", [False, "False", 0])
def test_an_unused_label_column_that_marks_a_reply_as_false_raises(load, chat, false):
    rows = [
        {"prompt": "q", "completion": text, "label": label} for text, label in [("a", True), ("b", false)]
    ]
    drop, keep = "data.columns.label=label", r"ignore_columns=\[label\]"
    remedies = f"If it is a class.*{keep}.*{drop}" if str(false) == "0" else f"{drop}.*{keep}"
    with pytest.raises(UserError, match=f"line 2: .*{remedies}"):
        load(rows)
    data = load(rows, columns={"label": "label"})
    assert [targets(chat, example.sequences[0]) for example in data.train] == [["a<|end|>"]]
    assert "dropped 1 of 2 rows whose label is false" in "".join(data.notes)
    assert len(load(rows, ignore_columns=["label"]).train) == 2
    assert len(load([{"text": "some", "label": false}]).train) == 1


QA = {"question": "q", "answer": "a"}


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (QA | {"choices": ["x", "y"]}, "would not see the column choices"),
        (QA | {"instruction": "Translate"}, "would not see the column instruction"),
        (QA | {"images": ["a.png"]}, "cannot be shown images"),
        (QA | {"history": "Had flu"}, "history must be messages or"),
        (QA | {"functions": ["main"]}, "functions must be"),
        (QA | {"chat_template_kwargs": {"tokenize": True}}, "cannot set tokenize"),
        ({"messages": turns("q", "a", "r"), "response": "b"}, "data.columns.prompt=messages"),
        ({"messages": turns("q", "a", "r"), "answer": 0}, "answer would not be trained on"),
        ({"messages": turns("q"), "answer": "b"}, "answer would not be trained on"),
        (whole(turns("q")) | {"prompt": "other"}, "does not contain the text of the column prompt"),
        (whole(turns("j", "k", "q")) | {"prompt": "q", "history": turns(*"hijk")}, "only the end of history"),
        ({"messages": [*turns("q"), reply("a", weight=0.5)]}, "weight must be 0, 1, true or false"),
    ],
)
def test_unsupported_columns_and_fields_are_refused(row, message):
    with pytest.raises(UserError, match=message):
        dialogue(row)


def test_unused_columns_and_fields_are_listed(load):
    rows = [
        {"messages": turns("q", "a"), "id": 1},
        {"messages": [*turns("q"), reply("b", mood=1)], "by": "A"},
    ]
    notes = [note.split(": ", 1)[1] for note in load(rows).notes]
    assert "columns not used: id, by" in notes
    twice = {"messages": [{"role": "system", "content": "Own"}, *turns("q", "a")], "system": "Other"}
    assert "1 rows use their own system message" in load([twice]).notes[1]
    assert "message fields not used, unless by the chat template: mood" in notes


def test_verls_parquet_layout_is_read(load, tmp_path):
    others = {"data_source": "gsm8k", "reward_model": {"ground_truth": "007"}, "extra_info": {"index": 3}}
    # Nulls inside objects are taken out, and checkpoints know the records so.
    frame = pd.DataFrame([{"prompt": turns("q")} | others | {"extra_info": {"index": 3, "hint": None}}])
    columns = {"answer": "reward_model.ground_truth"}
    (example,) = load(frame.to_parquet(), "prompts", name="a.parquet", columns=columns).train
    assert (example.prompt, example.row["answer"]) == (turns("q"), "007")
    assert others.items() <= example.row.items()
    assert load(frame.to_csv(), "prompts", name="a.csv", columns=columns).train[0].row["answer"] == "007"
    with pytest.raises(UserError, match=r"data.columns.answer is reward_model.truth, but"):
        load(tmp_path / "a.parquet", "prompts", columns={"answer": "reward_model.truth"})


@pytest.mark.parametrize("kind", ["replies", "pairs"])
def test_openais_preference_format_is_read(load, kind):
    request = {"messages": PAIR["prompt"], "tools": [], "parallel_tool_calls": True}
    row = {"input": request, "preferred_output": PAIR["chosen"], "non_preferred_output": PAIR["rejected"]}
    assert load([row], kind).train.fingerprint == load([PAIR], kind).train.fingerprint
    assert (
        load(pd.DataFrame([row]).to_csv(), kind, name="a.csv").train.fingerprint
        == load([PAIR], kind).train.fingerprint
    )
    assert dialogue(row | {"input": request | {"tools": [{"name": "f"}]}}, kind).tools == [{"name": "f"}]
