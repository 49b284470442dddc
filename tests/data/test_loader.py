"""A short run reads only the start of its data, and gets the examples that it would get from all of it."""

import json
from functools import partial

import pytest

from padless.config import DataConfig, RunConfig, SamplerConfig
from padless.data import documents, load, loader, tokenise
from padless.data.loader import DataLoader
from padless.errors import UserError
from tests.recipes.lab import assert_same_run, edited, saved, write_rows

BATCH = 5
ROWS = [{"text": f"Row {n % 170} " + "word " * (40 if n % 23 == 0 else n % 5)} for n in range(200)]
STREAM = {"streaming": True, "buffer_size": 16}


@pytest.fixture(autouse=True)
def every_file_is_large(monkeypatch):
    monkeypatch.setattr(load, "SMALL_BYTES", 0)
    monkeypatch.setattr(loader, "MIN_EXAMPLES", 8)
    monkeypatch.setattr(tokenise, "CHUNK_CHARACTERS", 50)
    monkeypatch.setattr(documents, "BLOCK_CHARACTERS", 200)


@pytest.fixture
def open_loader(chat, tmp_path):
    (tmp_path / "hub").mkdir()
    paths = {"rows": write_rows(tmp_path / "hub" / "train.jsonl", ROWS)}
    paths["few"] = write_rows(tmp_path / "few.jsonl", [{"text": f"Other {n}"} for n in range(3)])

    def open_loader(sampler, keys, max_steps):
        keys = {"source": "file", "max_dropped": 0.5} | keys
        if keys["source"] == "mix":
            keys["sources"] = {
                name: {"path": str(paths[name])} | own for name, own in keys["sources"].items()
            }
        else:
            keys |= (
                {"name": str(tmp_path / "hub")} if keys["source"] == "hub" else {"path": str(paths["rows"])}
            )
        cfg = RunConfig(data=DataConfig(**keys), sampler=SamplerConfig(sampler))
        cfg.train.max_steps, cfg.train.batch_size = max_steps, BATCH
        return DataLoader(cfg, partial(load.load_data, chat=chat, kind="replies", seed=0, max_length=32))

    return open_loader


def tokens(examples):
    return [(example.source, example.index, example.sequences[0].tokens.tolist()) for example in examples]


@pytest.mark.parametrize(
    ("sampler", "keys"),
    [
        ("sequential", {}),
        ("sequential", {"overlong": "split"}),
        ("sequential", {"source": "mix", "sources": {"rows": {"weight": 1}, "few": {"weight": 4}}}),
        ("shuffled", STREAM | {"source": "hub", "eval_fraction": 0.2}),
        ("shuffled", STREAM | {"overlong": "split", "eval_fraction": 0.2}),
        ("shuffled", {"source": "mix", "sources": {"rows": STREAM | {"weight": 2}, "few": {}}}),
    ],
)
def test_a_part_of_the_data_gives_the_batches_and_held_out_rows_of_the_whole(sampler, keys, open_loader):
    whole, short = open_loader(sampler, keys, None), open_loader(sampler, keys, 2)
    assert len(short.mix.train) < len(whole.mix.train) / 4 and not whole.mix.limits
    assert short.has_fingerprint(whole.mix.fingerprint) and whole.has_fingerprint(short.mix.fingerprint)
    if held_out := whole.mix.eval:
        assert (
            tokens(short.mix.eval) == tokens(held_out) and short.mix.eval.fingerprint == held_out.fingerprint
        )
        assert set(held_out.message_digests).isdisjoint(whole.mix.train.message_digests)
    for number in range(len(whole.sampler(BATCH)) + 3):  # into the second epoch
        assert tokens(short.batch(number, BATCH)) == tokens(whole.batch(number, BATCH))


def test_all_is_read_if_later_rows_could_change_the_first_batches(open_loader):
    by_size = {"source": "mix", "sources": {"rows": {}, "few": {}}}
    cases = [
        ("shuffled", {}),
        ("bucketed", {}),
        ("sequential", {"eval_fraction": 0.1}),
        ("sequential", by_size),
    ]
    assert not any(open_loader(sampler, keys, 2).mix.limits for sampler, keys in cases)
    with pytest.raises(UserError, match=r"Give each of data\.sources a weight"):
        open_loader("shuffled", by_size | STREAM, 2)
    plain, streamed = open_loader("shuffled", {}, 2), open_loader("shuffled", STREAM, 2)
    assert not plain.has_fingerprint(streamed.mix.fingerprint)
    assert not streamed.has_fingerprint(plain.mix.fingerprint)


def test_a_file_that_changes_under_a_run_is_not_read_on(open_loader, tmp_path):
    short = open_loader("sequential", {}, 2)
    write_rows(tmp_path / "hub" / "train.jsonl", ROWS[2:])
    with pytest.raises(UserError, match="has changed since the run began"):
        short.batch(20, BATCH)

    (book := tmp_path / "book.txt").write_text("word " * 2000)
    short = open_loader("sequential", {"source": "mix", "sources": {"rows": {"path": str(book)}}}, 10)
    book.write_text("word " * 150 + "text " * 1850)  # past the first block, which identifies a document
    with pytest.raises(UserError, match="has changed since the run began"):
        short.batch(20, BATCH)


def test_a_late_bad_row_saves_the_run_which_resumes_once_the_row_is_mended(lab, tmp_path):
    path = write_rows(tmp_path / "rows.jsonl", ROWS)
    script = edited(
        "sft", "in run.steps():\n", "in run.steps():\n        step.examples += step.draw()\n", tmp_path
    )
    options = f"data.path={path}", "sampler=sequential", "scheduler=constant", "train.batch_size=8"
    run = partial(lab.run, "sft", script=script)
    run(straight := tmp_path / "straight", *options, "train.max_steps=5")

    good = path.read_text()
    path.write_text(good.replace(json.dumps(ROWS[60]), "{broken"))
    failed = run(folder := tmp_path / "run", *options, "train.max_steps=4", fails=True)
    assert "rows.jsonl, line 61" in failed.stderr and saved(folder) == ["step_000002"]

    resume = *options, "train.max_steps=5", "checkpoint.resume=auto"
    path.write_text(good.replace("Row 3 ", "Row three "))
    assert "the training data differs" in run(folder, *resume, fails=True).stderr
    path.write_text(good)
    run(folder, *resume)
    assert_same_run(folder, straight)
    path.write_text(good.replace("Row 70 ", "Row seventy "))  # trained on, but not read at start-up
    assert "the training data differs" in run(folder, *resume, fails=True).stderr
