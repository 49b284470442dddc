"""Loading one source: dropped rows, held-out rows, the tokenisation cache and the fingerprint."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from omegaconf import OmegaConf

from padless.config import DataConfig, validate
from padless.data import examples
from padless.data.builtin_tasks import HELD_OUT_CITIES
from padless.data.load import load_data
from padless.data.tokenise import ExampleBuilder
from padless.errors import UserError
from tests.chat.helpers import chat_with, targets

ROWS = [{"prompt": f"q{number}", "answer": str(number)} for number in range(20)]


@pytest.fixture
def builds(monkeypatch, tmp_path):
    """Use an empty cache, and return a list that gains a source's name whenever it is tokenised."""
    monkeypatch.setenv("PADLESS_CACHE", str(tmp_path / "cache"))
    names, run = [], ExampleBuilder.run

    def counted(self, source, folder, report):
        names.append(source.name)
        time.sleep(0.02)
        run(self, source, folder, report)

    monkeypatch.setattr(ExampleBuilder, "run", counted)
    return names


def test_long_and_empty_rows_are_dropped_and_counted(load):
    rows = [ROWS[0], {"prompt": "q", "answer": "x" * 50}, {"prompt": "q", "answer": None}]
    load = partial(load, max_dropped=0.67)
    short, long = load(rows).train.lengths
    data = load(rows, max_length=int(long) - 1)
    assert (data.train.lengths.tolist(), data.train.dropped_lengths.tolist()) == ([short], [long])
    assert f"dropped 1 of 3 rows over the max_length of {long - 1} tokens (first at line 2)" in data.notes[2]
    assert "dropped 1 of 3 rows with no reply (first at line 3)" in "".join(data.notes)
    assert len(load(rows, max_length=int(long)).train) == 2
    with pytest.raises(UserError, match=f"No row is left. The shortest has {short} tokens"):
        load(rows, max_length=2)


def test_rows_are_held_out_only_when_asked(load):
    assert (len(load(ROWS).train), load(ROWS).eval) == (20, None)
    data = load(ROWS, "prompts", eval_fraction=0.25)
    train, held_out = ([int(e.row["answer"]) for e in split] for split in (data.train, data.eval))
    assert (len(held_out), sorted(train + held_out), sorted(train)) == (5, list(range(20)), train)
    assert [example.index for example in data.eval] == list(range(5))
    assert data.train.fingerprint != load(ROWS, "prompts").train.fingerprint


def test_dropping_over_a_tenth_of_the_rows_raises_unless_max_dropped_allows_it(load):
    def rows(long):
        return [{"prompt": f"q{n}", "answer": "x" * (99 if n < long else 1)} for n in range(50)]

    assert len(load(rows(5), max_length=50).train) == 45
    with pytest.raises(UserError, match=r"(?s)45 of 50 rows over.*data.max_length.*data.max_dropped=0.9\."):
        load(rows(45), max_length=50)
    assert len(load(rows(45), max_length=50, max_dropped=0.9).train) == 5
    with pytest.raises(UserError, match=r"(?s)6 of 50 rows with no reply.*data.max_dropped=0.12\."):
        load(rows(0)[:44] + [{"prompt": "q", "answer": ""}] * 6)


@pytest.mark.parametrize("kind", ["replies", "prompts"])
def test_duplicate_rows_fall_on_one_side_of_the_split(load, kind):
    data = load([row | {"id": n} for n, row in enumerate(ROWS * 5)], kind, eval_fraction=0.2)
    train, held_out = ({e.sequences[0].tokens.tobytes() for e in part} for part in (data.train, data.eval))
    assert (len(data.eval), len(held_out), len(train), train & held_out) == (20, 4, 16, set())
    with pytest.raises(UserError, match="none of 1 distinct rows"):
        load(ROWS[:1] * 9, kind, eval_fraction=0.2)


def test_distinct_rows_are_held_out_by_a_fixed_permutation(load):
    """The permutation must never change, or a resumed run would train on its held-out rows."""
    held_out = load(ROWS, "prompts", eval_fraction=0.25).eval
    assert [int(e.row["answer"]) for e in held_out] == sorted(np.random.default_rng(0).permutation(20)[:5])


def test_overlap_between_the_eval_file_and_the_training_data_is_counted(load, tmp_path):
    (tmp_path / "test.json").write_text(json.dumps(ROWS[15:]))
    notes = load(ROWS[:17], eval_path=str(tmp_path / "test.json")).notes
    assert "2 of 5 held-out rows are also in the training data" in notes
    assert "also in" not in "".join(load(ROWS[:15], eval_path=str(tmp_path / "test.json")).notes)


def test_eval_data_loads_without_training_data(chat, tmp_path):
    (tmp_path / "a.json").write_text(json.dumps(ROWS))
    data = load_data(DataConfig(source="file", eval_path=str(tmp_path / "a.json")), chat, "prompts", 0, 99)
    assert (len(data.train), len(data.train.lengths), len(data.eval)) == (0, 0, 20)


def test_the_cache_key_and_the_dataset_hash_change_with_content_and_settings(load, builds):
    first = load(ROWS, "prompts").train.fingerprint
    assert (load(ROWS, "prompts", name="moved.jsonl").train.fingerprint, len(builds)) == (first, 1)
    changed = [
        load([*ROWS[:-1], ROWS[-1] | {"answer": "other"}], "prompts"),
        load(ROWS, "prompts", system_prompt="s"),
        load(ROWS, "prompts", chat=chat_with(None)),
        load(ROWS, "replies"),
    ]
    assert len({first, *(data.train.fingerprint for data in changed)}) == 5


def test_processes_that_start_together_tokenise_a_dataset_only_once(load, builds, tmp_path):
    (tmp_path / "a.json").write_text(json.dumps(ROWS))
    with ThreadPoolExecutor(3) as pool:
        sizes = list(pool.map(lambda _: len(load(tmp_path / "a.json").train), range(3)))
    assert (sizes, len(builds)) == ([20] * 3, 1)


def test_a_damaged_cache_is_built_again(load, builds, tmp_path):
    load(ROWS)
    next(tmp_path.glob("cache/data/*/tokens")).unlink()
    assert (len(load(ROWS).train[19].sequences), len(builds)) == (1, 2)


def test_the_built_in_toy_dataset_has_fixed_held_out_rows(chat):
    def cities(kind, seed=0):
        return load_data(DataConfig(size=40), chat, kind, seed, 2048)

    data = cities("prompts")
    assert (len(data.train), len(data.eval)) == (40, 32)
    assert all(example.row["answer"] in example.prompt for example in [*data.train, *data.eval])
    assert not {example.prompt for example in data.train} & {example.prompt for example in data.eval}
    trained, held_out = ({example.row["answer"] for example in split} for split in (data.train, data.eval))
    assert held_out & set(HELD_OUT_CITIES) and not trained & set(HELD_OUT_CITIES)
    assert (
        cities("prompts").train.fingerprint
        == data.train.fingerprint
        != cities("prompts", 1).train.fingerprint
    )
    for asked, reply, pair in zip(data.train, cities("replies").train, cities("pairs").train):
        chosen, rejected = (targets(chat, side) for side in pair.sequences)
        assert targets(chat, reply.sequences[0]) == chosen == [asked.row["answer"] + "<|end|>"] != rejected


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"path": "a.jsonl"}, "data.path needs data=file"),
        ({"source": "file"}, "needs data.path"),
        ({"source": "hub"}, "needs data.name"),
        ({"source": "file", "path": "a", "subset": "b"}, "data.subset needs data=hub"),
        ({"source": "file", "path": "a", "eval_path": "b", "eval_fraction": 0.1}, "cannot go with"),
        ({"source": "file", "path": "a", "encoding": "klingon"}, "must be a text encoding"),
        ({"source": "file", "path": {"train": "a"}}, "data.path must be a file, a folder or a glob"),
        ({"max_dropped": 10}, "share from 0 to 1"),
        ({"template_kwargs": {"tokenize": True}}, "cannot set tokenize"),
    ],
)
def test_conflicting_data_config_keys_are_refused(keys, message):
    with pytest.raises(UserError, match=message):
        validate(DataConfig(**keys))


def test_the_gsm8k_preset_fits_the_schema():
    preset = OmegaConf.load(Path(__file__).parents[2] / "conf/data/gsm8k.yaml")
    config = OmegaConf.to_object(OmegaConf.merge(DataConfig, preset.data))
    validate(config)
    assert (config.source, config.eval_split) == ("hub", "test")


@pytest.mark.parametrize(
    ("kind", "row"),
    [
        ("replies", {"prompt": "Tide?", "completion": "High"}),
        ("replies", {"prompt": "Tide?", "answer": "High"}),
        ("pairs", {"prompt": "Tide?", "chosen": "High", "rejected": "Low"}),
    ],
)
def test_sft_and_dpo_rows_keep_extra_columns_without_changing_the_dataset_hash(load, kind, row):
    data = load([row | {"Sample Weight": 0.5}, row], kind)
    assert [example.prompt for example in data.train] == ["Tide?"] * 2
    assert [example.row for example in data.train] == [
        {"Sample Weight": value, "sample_weight": value} for value in (0.5, None)
    ]
    assert data.train.fingerprint == load([row, row], kind).train.fingerprint


def test_the_cache_key_hashes_the_source_code_of_the_data_and_chat_packages(monkeypatch):
    monkeypatch.setattr(
        examples, "digest_files", lambda paths: {f"{path.parent.name}/{path.name}" for path in paths}
    )
    assert examples._digest_code.__wrapped__() >= {"data/tokenise.py", "chat/loss_mask.py"}
