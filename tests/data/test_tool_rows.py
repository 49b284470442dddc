"""Calls and schemas reach the chat template as the row has them, from every source."""

import json

import pytest

from padless.config import DataConfig
from padless.data.load import load_data
from tests.chat.helpers import chat_with, turns

# Prints calls and schemas whole, and each argument as Python would.
TEMPLATE = (
    "{{ tools | tojson if tools }}{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content or '' }}"
    "{% for call in m.tool_calls or [] %}{{ call | tojson }}{{ call.function.arguments }}{% endfor %}"
    "<|end|>\n{% endfor %}{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)


def row(name, **arguments):
    properties = {key: {"type": "number", "default": None} for key in arguments}
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return {
        "messages": [*turns("q"), {"role": "assistant", "content": "", "tool_calls": [call]}],
        "tools": [{"type": "function", "function": {"name": name, "parameters": {"properties": properties}}}],
    }


UNEVEN = [row("f", b=1, a=None), row("g", a=0.5, c="x/é", b=2)]


@pytest.fixture(scope="module")
def chat():
    return chat_with(TEMPLATE)


def assert_as_written(chat, data, rows):
    expected = [chat.tokenizer.apply_chat_template(r["messages"], r["tools"], tokenize=False) for r in rows]
    assert [chat.decode(example.sequences[0].tokens) + "\n" for example in data.train] == expected


def test_tool_calls_from_jsonl_reach_the_chat_template_unchanged(load, chat):
    text = "".join(json.dumps(row).replace("0.5", "0.50") + "\n" for row in UNEVEN)
    assert_as_written(chat, load(text, max_length=999), UNEVEN)


@pytest.mark.parametrize("rows", [UNEVEN, [row("f", b=1, a=None)] * 2], ids=["Json feature", "structs"])
def test_tool_calls_from_arrow_datasets_reach_the_chat_template_unchanged(
    load, chat, rows, tmp_path, monkeypatch
):
    import datasets

    if not hasattr(datasets, "Json"):
        pytest.skip("this version of datasets has no Json feature")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    dataset = datasets.Dataset.from_list(rows, on_mixed_types="use_json")
    if rows is not UNEVEN:
        dataset = datasets.Dataset.from_list(rows)
    dataset.save_to_disk(tmp_path / "saved")
    dataset.to_parquet(tmp_path / "hub" / "train.parquet")
    assert_as_written(chat, load(tmp_path / "saved", max_length=999), rows)
    assert_as_written(chat, load(tmp_path / "hub" / "train.parquet", max_length=999), rows)
    hub = DataConfig(source="hub", name=str(tmp_path / "hub"))
    assert_as_written(chat, load_data(hub, chat, "replies", 0, 999), rows)


def test_null_dict_keys_that_arrow_adds_are_removed(load, chat, tmp_path):
    import pyarrow as pa
    import pyarrow.parquet as pq

    rows = json.loads(json.dumps([row("f", a=1), row("g", b="x")]).replace(', "default": null', ""))
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    assert_as_written(chat, load(tmp_path / "a.parquet", max_length=999), rows)


@pytest.mark.parametrize("key", ["arguments", "parameters"])
def test_openais_older_functions_column_becomes_tools(load, chat, key):
    new = row("f", a=1)
    call = {"role": "assistant", "content": None, "function_call": {"name": "f", key: {"a": 1}}}
    old = {"messages": [*turns("q"), call], "functions": [tool["function"] for tool in new["tools"]]}
    assert_as_written(chat, load([old], max_length=999), [new])


def test_a_stored_prompts_tool_calls_have_arguments_first_to_keep_the_dataset_hash_stable(load):
    prompt = [*row("f", a=1)["messages"], {"role": "tool", "content": "2"}]
    (example,) = load([{"prompt": prompt}], "prompts").train
    assert example.prompt == prompt
    assert list(example.prompt[1]["tool_calls"][0]["function"]) == ["arguments", "name"]
