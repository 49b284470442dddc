"""Every column and message field is honoured, asked about or named."""

import copy
import io
import json

import pandas as pd
import pytest

from padless.config import DataConfig
from padless.data.dialogues import Dialogues
from padless.errors import UserError
from tests.data.helpers import prompt_text, targets, turns


def dialogue(row, kind="replies", **keys):
    return Dialogues(DataConfig(**keys), kind, has_template=True).read(copy.deepcopy(row))


def reply(content, **fields):
    return {"role": "assistant", "content": content, **fields}


PAIR = {"prompt": turns("It's\nme"), "chosen": [reply("good")], "rejected": [reply('"bad"')]}


def sharegpt(messages):
    return [
        {"from": {"user": "human", "assistant": "gpt"}[m["role"]], "value": m["content"]} for m in messages
    ]


@pytest.mark.parametrize("spell", [repr, json.dumps, lambda messages: json.dumps(sharegpt(messages))])
def test_messages_that_were_saved_as_text_are_messages(load, spell):
    expected, row = load([PAIR], "pairs").fingerprint, {key: spell(value) for key, value in PAIR.items()}
    assert load(pd.DataFrame([row]).to_csv(), "pairs", name="a.csv").fingerprint == expected
    data = load([row], "pairs")
    assert data.fingerprint == expected
    assert "chosen is text that spells messages in 1 rows" in "".join(data.notes)
    assert load([row], "prompts").train[0].prompt == PAIR["prompt"]


def test_messages_as_numpy_prints_them(load):
    messages = turns(*([{"type": "text", "text": text}] for text in ("it's array(1)} {", "a}\n {b")))
    text = pd.read_parquet(io.BytesIO(pd.DataFrame({"messages": [messages]}).to_parquet())).to_csv()
    assert "}\n {'role'" in text and "dtype=object" in text
    assert load(text, name="a.csv").fingerprint == load([{"messages": messages}]).fingerprint


@pytest.mark.parametrize(
    "text",
    [
        '[{"name":"Ann","role":"admin"}]',
        '[{"name":"Ann","role":"user"}]',
        '[{"from":"Rome","value":3}]',
        '[{"role":"user","content":"Hi"}] is a list',
    ],
)
def test_other_json_is_text(load, chat, text):
    data = load(pd.DataFrame([{"prompt": "q", "completion": text}]).to_csv(), name="a.csv")
    assert targets(chat, data.train[0].sequences[0]) == [text + "<|end|>"]


def test_damaged_messages_do_not_pass_as_text():
    with pytest.raises(UserError, match="completion looks like messages"):
        dialogue({"prompt": "q", "completion": repr([reply("a long reply")])[:-9]})


@pytest.mark.parametrize("kind", ["replies", "pairs", "prompts"])
def test_a_prompt_that_ends_in_the_assistants_words_is_continued(kind):
    started = turns("Sky?", "The colour is")
    rows = {
        "replies": {"completion": " blue"},
        "pairs": {"chosen": " blue", "rejected": " red"},
        "prompts": {},
    }
    found = dialogue({"prompt": started} | rows[kind], kind)
    assert (found.continues, found.prompt, found.written) == (True, started, started)
    found = dialogue({"prompt": turns("Sky?", "")} | rows[kind], kind)
    assert (found.continues, found.prompt) == (False, turns("Sky?"))


def test_a_conversations_last_reply_is_not_continued():
    whole = turns("Sky?", "Blue")
    for row, kind in [({}, "prompts"), ({"chosen": "Blue", "rejected": "Red"}, "pairs")]:
        found = dialogue({"messages": whole} | row, kind)
        assert (found.continues, found.prompt, found.replies[0]) == (False, whole[:1], whole[1:])


@pytest.mark.parametrize("history", [[["q1", "a1"]], "[('q1', 'a1')]", turns("q1", "a1")])
def test_alpacas_history_comes_before_the_prompt(load, chat, history):
    row = {"instruction": "q2", "input": "", "output": "a2", "history": history, "system": "s"}
    messages = [{"role": "system", "content": "s"}, *turns("q1", "a1", "q2", "a2")]
    assert load([row]).fingerprint == load([{"messages": messages}]).fingerprint
    asked = dialogue(row, "prompts", prompt_template="{prompt}?").prompt
    assert asked == [messages[0], *turns("q1", "a1", "q2?")]
    assert dialogue(row, ignore_columns=["history"]).prompt == [messages[0], *turns("q2")]


@pytest.mark.parametrize("mark", [{"loss": False}, {"train": False}, {"weight": "0"}, {"masked": True}])
def test_a_reply_that_is_marked_as_context_is_not_learnt(load, chat, mark):
    messages = [*turns("q1"), reply("bad", **mark), *turns("q2"), reply("good", loss=True)]
    (sequence,) = load([{"messages": messages}]).train[0].sequences
    assert targets(chat, sequence) == ["good<|end|>"]
    assert "bad" in prompt_text(chat, sequence)


@pytest.mark.parametrize("kwargs", [{"enable_thinking": False}, '{"enable_thinking": false}'])
def test_a_row_brings_its_own_template_kwargs(kwargs):
    row = {"messages": turns("q", "a"), "chat_template_kwargs": kwargs}
    assert dialogue(row).template_kwargs == {"enable_thinking": False}


def test_an_input_goes_below_any_prompt_once():
    assert dialogue({"prompt": "Do", "input": "this", "output": "a"}).prompt == turns("Do\n\nthis")
    assert dialogue({"prompt": "Add a", "input": "d", "output": "a"}).prompt == turns("Add a\n\nd")
    for prompt, text in [
        ("Do: this", "this"),
        ("Put 'what is written here' in French", "what is written here"),
    ]:
        assert dialogue({"prompt": turns(prompt), "input": text, "output": "a"}).prompt == turns(prompt)
    made = {"prompt": "Do: this", "instruction": "Do", "input": "this", "output": "a"}
    assert dialogue(made).prompt == turns("Do: this")


@pytest.mark.parametrize("kind", ["replies", "prompts"])
def test_a_context_that_the_model_would_not_see_stops_the_run(load, chat, kind):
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
def test_a_reply_that_is_labelled_false_stops_the_run(load, chat, false):
    rows = [
        {"prompt": "q", "completion": text, "label": label} for text, label in [("a", True), ("b", false)]
    ]
    with pytest.raises(UserError, match=r"line 2: .*data.columns.label=label.*ignore_columns=\[label\]"):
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
        (QA | {"images": ["a.png"]}, "text alone"),
        (QA | {"history": "Had flu"}, "history must be messages or"),
        (QA | {"functions": ["main"]}, "functions must be"),
        (QA | {"chat_template_kwargs": {"tokenize": True}}, "cannot set tokenize"),
        ({"messages": turns("q", "a", "r"), "response": "b"}, "data.columns.prompt=messages"),
        ({"messages": [*turns("q"), reply("a", weight=0.5)]}, "weight must be 0, 1, true or false"),
    ],
)
def test_what_cannot_be_honoured_is_refused(row, message):
    with pytest.raises(UserError, match=message):
        dialogue(row)


def test_what_is_not_used_is_listed(load):
    rows = [
        {"messages": turns("q", "a"), "id": 1},
        {"messages": [*turns("q"), reply("b", mood=1)], "by": "A"},
    ]
    notes = [note.split(": ", 1)[1] for note in load(rows).notes]
    assert "columns not used: id, by" in notes
    twice = {"messages": [{"role": "system", "content": "Own"}, *turns("q", "a")], "system": "Other"}
    assert "1 rows keep their own system turn" in load([twice]).notes[1]
    assert "message fields not used, unless by the chat template: mood" in notes


def test_verls_parquet(load, tmp_path):
    others = {"data_source": "gsm8k", "reward_model": {"ground_truth": "007"}, "extra_info": {"index": 3}}
    frame = pd.DataFrame([{"prompt": turns("q")} | others])
    columns = {"answer": "reward_model.ground_truth"}
    (example,) = load(frame.to_parquet(), "prompts", name="a.parquet", columns=columns).train
    assert (example.prompt, example.row["answer"]) == (turns("q"), "007")
    assert others.items() <= example.row.items()
    assert load(frame.to_csv(), "prompts", name="a.csv", columns=columns).train[0].row["answer"] == "007"
    with pytest.raises(UserError, match=r"data.columns.answer is reward_model.truth, but"):
        load(tmp_path / "a.parquet", "prompts", columns={"answer": "reward_model.truth"})


@pytest.mark.parametrize("kind", ["replies", "pairs"])
def test_openais_preference_format(load, kind):
    request = {"messages": PAIR["prompt"], "tools": [], "parallel_tool_calls": True}
    row = {"input": request, "preferred_output": PAIR["chosen"], "non_preferred_output": PAIR["rejected"]}
    assert load([row], kind).fingerprint == load([PAIR], kind).fingerprint
    assert (
        load(pd.DataFrame([row]).to_csv(), kind, name="a.csv").fingerprint == load([PAIR], kind).fingerprint
    )
    assert dialogue(row | {"input": request | {"tools": [{"name": "f"}]}}, kind).tools == [{"name": "f"}]
