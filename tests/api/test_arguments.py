"""The overrides, datasets and rewards given to `padless.train` reach the run unchanged."""

import runpy
import subprocess
import sys
import threading
from functools import partial
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pytest

from padless import UserError
from padless.api.data import data_overrides
from padless.api.training import build_arguments
from padless.config import DataConfig
from padless.data.files import open_files
from padless.run import load_recipe

TEXTS = [
    *("a, b", 'it\'s "so"', "${oc.env:HOME}", r"\${x} \\${y", "a\nb\t", "end\\", "[1]", "{a:b}", "né 😀"),
    *("null", "True", "1e-5", "007", ".5", "-", "", " ", "range(3)", "a=b", "plain/path.txt"),
]
CALL = {"role": "assistant", "tool_calls": [{"function": {"name": "now", "arguments": {}}}]}
ROWS = [
    {"messages": [{"role": "user", "content": f"q{n}"}, CALL], "n": n, "zip": f"00{n}", "x": n / 2}
    for n in range(6)
]
NOTEBOOK = """
import dataclasses, re
WORDS, PATTERN = {"a", "bb", "ccc", "dddd"}, re.compile("a+")

@dataclasses.dataclass
class Scaled:
    scale: int
    def __call__(self, completion):
        return self.scale * count(completion)

def count(text):
    return sum(word in WORDS for word in text.split()) + len(PATTERN.findall(text))

rewards = [Scaled(2), lambda completion: count(completion)]
"""


def resolve(arguments):
    return load_recipe("sft").configure(arguments).cfg


def find_value(key, arguments):
    return dict(each.lstrip("+").split("=", 1) for each in arguments)[key]


def read_rows(arguments, key="data.path"):
    return [row for _, row in open_files(find_value(key, arguments), DataConfig(), "train").read()]


def test_a_value_is_never_read_as_hydras_syntax():
    kwargs = {f"k{n}": text for n, text in enumerate(TEXTS)} | {"nested": [{"a": TEXTS}, None, True, -2]}
    prompt, path = " ".join(TEXTS), Path("my data/a,b ${c}.jsonl")
    cfg = resolve(
        build_arguments(
            {"lora": "default", "data": "file", "data.path": path, "data.system_prompt": prompt}
            | {"data.template_kwargs": kwargs, "optimizer": {"lr": np.float64(1e-5)}, "checkpoint.keep": None}
        )
    )
    assert (cfg.data.template_kwargs, cfg.data.system_prompt, cfg.data.path) == (kwargs, prompt, str(path))
    assert cfg.optimizer.lr == 1e-5 and cfg.lora.rank and cfg.checkpoint.keep is None


def test_a_data_sources_value_is_never_read_as_hydras_syntax():
    source = {"path": "a.jsonl", "system_prompt": " ".join(TEXTS)}
    cfg = resolve(build_arguments({"data": "mix", "data.sources": {"a": source}, "eval.sets": {"b": source}}))
    assert {part.data.system_prompt for part in cfg.data_sources.values()} == {" ".join(TEXTS)}


def test_a_dataset_keeps_its_order_selection_format_and_transform():
    dataset = datasets.Dataset.from_list(ROWS)
    chosen = dataset.shuffle(seed=0).select(range(4))
    arguments = build_arguments(
        {}, datasets.DatasetDict(train=chosen, test=dataset.with_format("numpy", ["n"]))
    )
    assert read_rows(arguments) == [ROWS[n] for n in chosen["n"]] != ROWS[:4]
    assert read_rows(arguments, "data.eval_path") == [{"n": n} for n in range(6)]
    assert (
        build_arguments({}, dataset.shuffle(seed=0).select(range(4)))
        == arguments[:2]
        != build_arguments({}, dataset)
    )
    assert not Path(find_value("data.path", arguments)).stat().st_mode & 0o077

    doubled = chosen.with_transform(lambda batch: {"text": np.array(batch["n"]) * 2})
    assert read_rows(build_arguments({}, doubled)) == [{"text": 2 * n} for n in chosen["n"]]
    for rows in (ROWS, [{"prompt": ["a"], "completion": ["b"]}], [{"answer": 1}, {"answer": "1"}]):
        assert read_rows(build_arguments({}, rows)) == rows


@pytest.mark.parametrize(
    "values", [["seven", 7], [7, "seven"], [[1], "a"], [{"a": 1}, {"a": "b"}], [2**70, 1]]
)
def test_a_dataframe_column_of_mixed_types_raises_an_error_that_names_it(values):
    with pytest.raises(UserError, match="The column answer of eval_dataset cannot be stored as one type"):
        data_overrides(None, pd.DataFrame({"prompt": ["a", "b"], "answer": values}), set())


def test_two_dataframe_columns_of_one_name_are_refused():
    with pytest.raises(UserError, match="two columns called prompt"):
        data_overrides(pd.DataFrame([["a", "b"]], columns=["prompt", "prompt"]), None, set())


def test_mixed_datasets_and_eval_sets_may_be_in_memory():
    sources = {"a": {"path": ROWS[:2], "weight": 2}, "b": {"path": datasets.Dataset.from_list(ROWS[2:])}}
    arguments = build_arguments({"data": "mix", "data.sources": sources}, eval_dataset={"c": ROWS[:1]})
    cfg = resolve(arguments)
    assert (list(cfg.data.sources), cfg.data.sources["a"]["weight"], list(cfg.eval.sets)) == (
        ["a", "b"],
        2,
        ["c"],
    )
    keys = ("data.sources.a.path", "data.sources.b.path", "eval.sets.c.path")
    assert [read_rows(arguments, key) for key in keys] == [ROWS[:2], ROWS[2:], ROWS[:1]]


def test_rewards_are_named_weighed_and_added_to_a_built_in_one():
    def longer(completion, than):
        return len(completion) > than

    rewards = [partial(longer, than=1), partial(longer, than=5), lambda completion: 0.5]
    reward = resolve(build_arguments(["reward=exact"], rewards=rewards, reward_weights=[2, 1, -1])).reward
    assert reward.part_weights() == {"exact": 1, "longer": 2, "longer_2": 1, "lambda": -1}
    loaded = runpy.run_path(reward.path)
    assert [loaded[name]("abc") for name in reward.functions] == [True, False, 0.5]


def test_a_pickled_rewards_path_changes_only_when_its_code_does(tmp_path, monkeypatch):
    def stage_path(source, cell="<cell 1>"):
        exec(compile(source, cell, "exec"), notebook := {"__name__": "__main__"})
        return find_value("reward.path", build_arguments({}, rewards=notebook["rewards"]))

    first = stage_path(NOTEBOOK)
    assert stage_path("\n\n" + NOTEBOOK, "<cell 7>") == first
    edits = [
        ("Scaled(2)", "Scaled(3)"),
        ('"bb"', '"b"'),
        ("a+", "a*"),
        ("+ len", "- len"),
        ("scale *", "scale +"),
    ]
    assert len({first, *(stage_path(NOTEBOOK.replace(*edit)) for edit in edits)}) == 1 + len(edits)

    monkeypatch.syspath_prepend(tmp_path)
    calling, paths = "import my_scores\nrewards = [lambda completion: my_scores.BEST]", set()
    for best in (1, 2):
        (tmp_path / "my_scores.py").write_text(f"BEST = {best}")
        paths.add(stage_path(calling))
    assert len(paths) == 2


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ({"overrides": "seed=1 lora=default"}, "as a dict"),
        ({"overrides": ["-m", "seed=1,2"]}, "in a loop"),
        ({"overrides": ["--help"]}, "takes no --help"),
        ({"overrides": {"seed": object()}}, "not a object"),
        ({"overrides": {"data.path": "a.jsonl"}, "dataset": ROWS}, "not both"),
        ({"dataset": {"train": ROWS, "validation": ROWS, "test": ROWS}}, "which is held out"),
        ({"dataset": iter(ROWS)}, "For a stream"),
        ({"dataset": []}, "no rows"),
        ({"eval_dataset": [{}, {"a": b""}]}, r"eval_dataset\[1\] cannot be written"),
        ({"rewards": ["math"]}, "takes callables"),
        ({"rewards": [len], "reward_weights": [1, 2]}, "2 reward_weights for 1"),
        ({"environment": Path()}, "takes a class, not a PosixPath"),
        ({"environment": lambda: None}, "say what it returns"),
        ({"environment": dict, "overrides": {"env.path": "a.py"}}, "not both"),
        ({"agent": dict}, "agent takes a function"),
        ({"agent": len, "tools": [len]}, "runs its own loop"),
        ({"agent": len, "overrides": {"env": "text"}}, "needs env=agent"),
        ({"agent": len, "rewards": {"run": len}}, "cannot be called run"),
        ({"tools": len}, "a list of functions"),
        ({"tools": [len], "overrides": {"env": "text"}}, "needs env=tools"),
        ({"rewards": partial(len, threading.Lock())}, "cannot be pickled.*lock"),
    ],
)
def test_invalid_arguments_raise_a_user_error(call, message):
    with pytest.raises(UserError, match=message):
        build_arguments(**{"overrides": ()} | call)


def test_the_callers_process_loads_no_large_library():
    code = "import sys, padless\nassert 'hydra' not in sys.modules\n"
    code += "padless.train\nassert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
