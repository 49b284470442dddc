"""Which rows are held out, and that a file is read alike wherever it is evaluated."""

from collections import Counter

import numpy as np
import pytest

from padless.config import SamplerConfig
from padless.data.load import load_data, load_mix
from padless.data.loader import build_sampler
from padless.errors import UserError
from tests.data.test_mix import config
from tests.recipes.lab import write_rows

ENV = {"name": "text", "path": "game.py"}


def sums(numbers):
    return [{"prompt": f"{n} + 1?", "answer": str(n + 1)} for n in numbers]


@pytest.fixture
def mix(chat, tmp_path):
    """Return a function that loads a mix, in which a `path` may be given as a list of rows."""

    def saved(entries):
        return entries and {
            name: entry | {"path": str(write_rows(tmp_path / f"{name}.jsonl", entry["path"]))}
            if isinstance(entry["path"], list)
            else entry
            for name, entry in entries.items()
        }

    def mix(sources=None, sets=None, kind="prompts", **data):
        parts = config(saved(sources), saved(sets), data).data_sources
        return parts, load_mix(parts, lambda each, limits: load_data(each, chat, kind, 0, 512, limits=limits))

    return mix


def prompts(examples):
    return {example.prompt for example in examples}


@pytest.mark.parametrize("kind", ["prompts", "replies"])
@pytest.mark.parametrize(
    "second",
    [
        {"path": sums(range(99, -1, -1))},
        {"path": sums(range(20, 120))},
        {"path": sums(range(20, 120)), "system_prompt": "Be brief.", "prompt_template": "Q: {prompt}"},
    ],
)
def test_no_dataset_in_a_mix_trains_on_rows_that_another_holds_out(mix, second, kind):
    _, data = mix({"a": {"path": sums(range(100))}, "b": second}, kind=kind, eval_fraction=0.1)
    assert not prompts(data.train) & prompts(data.eval)
    assert [len(each) for each in (*data.sets.values(), *data.sources.values())] == [10, 10, 90, 90]


def test_a_dataset_without_an_eval_split_still_drops_rows_that_another_holds_out(mix):
    formatted = [row | {"prompt": f"Q: {row['prompt']}"} for row in sums(range(100))]
    sources = {
        "a": {"path": formatted},
        "b": {"path": sums(range(100)), "prompt_template": "Q: {prompt}"},
        "c": {"path": sums(range(100)), "eval_fraction": 0.1, "prompt_template": "Q: {prompt}"},
    }
    _, data = mix(sources)
    assert [len(each) for each in data.sources.values()] == [90, 90, 90]
    assert "a: 10 rows are not trained on, since another source holds them out" in data.notes
    held_out = [{"prompt": prompt, "answer": "1"} for prompt in prompts(data.eval)]
    with pytest.raises(UserError, match=r"In data\.sources\.a: No row of this dataset is left to train on"):
        mix(sources | {"a": {"path": held_out}})


@pytest.mark.parametrize("env", [ENV, None])
def test_rows_with_one_common_prompt_but_different_columns_are_not_split_as_duplicates(mix, env):
    tasks = [{"prompt": f"Play game {n % 2}.", "board": n, "level": n % 7} for n in range(200)]
    _, data = mix(
        {"a": {"path": tasks, "env": env}, "b": {"path": tasks[::-1], "env": env}}, eval_fraction=0.05
    )
    trained, held_out = ({each.row["board"] for each in split} for split in (data.train, data.eval))
    assert (len(held_out), len(trained), len(data.eval)) == (10, 190, 20)


def test_without_an_environment_rows_with_the_same_question_go_to_the_same_split(load):
    for row in ({"answer": "1"}, {}):
        rows = [row | {"prompt": f"Question {n % 10}", "id": n} for n in range(200)]
        data = load(rows, "prompts", eval_fraction=0.05)
        assert len(data.eval) == 20 and not prompts(data.train) & prompts(data.eval)


def test_a_row_with_many_copies_does_not_enlarge_the_held_out_set(load):
    for place in range(0, 20, 3):
        rows = sums(range(place)) + sums([99] * 80) + sums(range(place, 20))
        assert len(load(rows, eval_fraction=0.1).eval) == 10


def test_a_dataset_of_weight_0_does_not_change_the_mixing_ratio_of_the_others(mix):
    sources = {"a": {"path": sums(range(90))}, "b": {"path": sums(range(100, 110))}}
    parts, data = mix(sources | {"c": {"path": sums(range(200, 220)), "weight": 0}})
    sampler = build_sampler(SamplerConfig(), parts, data, 100)
    assert Counter(data.train[row].source for row in sampler.batch(0)) == {"a": 90, "b": 10}


def test_compat_version_1_keeps_the_old_eval_split_and_mixing_ratios(mix):
    sources = {"a": {"path": sums(range(90))}, "b": {"path": sums(range(9, -1, -1)) * 2}}
    parts, data = mix(
        sources | {"c": {"path": sums(range(50)), "weight": 0}}, eval_fraction=0.2, compat_version=1
    )
    assert build_sampler(SamplerConfig(), parts, data, 8).shares == {"a": 0.5, "b": 0.5, "c": 0}
    taken = np.random.default_rng(0).permutation(10)[:2]
    assert prompts(data.sets["b"]) == {f"{9 - n} + 1?" for n in taken}
    assert [len(each) for each in data.sources.values()] == [72, 16, 40]


def test_an_eval_set_inherits_the_training_column_mapping_if_it_has_those_columns(mix, tmp_path):
    rows = [
        {"task": "2 + 2?", "answer": "Two and two are 4.", "meta": {"final": "4"}, "input": "x", "n": "n"}
    ]
    path = str(write_rows(tmp_path / "rows.jsonl", rows))
    sets = {
        "same": {"path": path},
        "copy": {"path": rows},
        "lacks": {"path": [{"question": "3 + 3?", "answer": "6"}]},
        "own": {"path": rows, "columns": {"answer": "n"}},
        "unset": {"path": rows, "columns": {"answer": None}},
    }
    reading = {"columns": {"prompt": "task", "answer": "meta.final"}, "ignore_columns": ["input"]}
    _, data = mix(None, sets, source="file", path=path, eval_path=path, **reading)
    assert {name: (each[0].prompt, each[0].row["answer"]) for name, each in data.sets.items()} == {
        **dict.fromkeys(("", "same", "copy"), ("2 + 2?", "4")),
        "lacks": ("3 + 3?", "6"),
        "own": ("2 + 2?", "n"),
        "unset": ("2 + 2?", "Two and two are 4."),
    }


def test_an_eval_set_inherits_the_settings_of_the_training_dataset_with_the_same_file(mix, tmp_path):
    (path := tmp_path / "rows.csv").write_bytes("Résumé\n\nTask;Final\nCafé?;oui\n".encode("cp1252"))
    source = {"path": str(path), "encoding": "cp1252", "columns": {"prompt": "task", "answer": "final"}}
    _, data = mix({"a": source}, {"again": {"path": str(path)}})
    assert (data.eval[0].prompt, data.eval[0].row["answer"]) == ("Café?", "oui")


@pytest.mark.parametrize(
    ("name", "content", "key"),
    [
        ("a.jsonl", b'{"messages": "oops"}', "ignore_columns"),
        ("a.jsonl", b'{"prompt": "p", "context": "unseen"}', "ignore_columns=[context]"),
        ("a.csv", "prompt\ncafé".encode("cp1252"), "encoding"),
    ],
)
def test_an_error_in_a_mix_names_the_config_key_of_the_failing_dataset(chat, tmp_path, name, content, key):
    (tmp_path / name).write_bytes(content)
    source = config({"math": {"path": str(tmp_path / name)}}, None, {}).data_sources["math"]
    with pytest.raises(UserError) as raised:
        load_data(source.data, chat, "prompts", 0, 512)
    assert f"data.sources.math.{key}" in str(raised.value)
