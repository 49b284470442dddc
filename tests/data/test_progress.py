"""Slow loads show progress on the main rank, and quick or cached ones show nothing."""

import gzip
import json
import random
import time
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from padless import terminal
from padless.config import DataConfig
from padless.data import examples
from padless.data.examples import ExampleWriter
from padless.data.files import open_files
from padless.terminal import show_progress


@pytest.fixture
def no_delay(monkeypatch):
    monkeypatch.setattr(terminal, "PROGRESS_DELAY_SECONDS", 0.0)
    monkeypatch.setattr(terminal, "PROGRESS_LINE_SECONDS", 0.01)
    for name in ("RANK", "FORCE_COLOR", "TTY_COMPATIBLE"):
        monkeypatch.delenv(name, raising=False)


def wait_for(capsys, text):
    """Return what stderr has received by the time that it contains `text`."""
    printed, deadline = "", time.monotonic() + 30
    while text not in printed:
        assert time.monotonic() < deadline, printed
        time.sleep(0.01)
        printed += capsys.readouterr().err
    return printed


def test_without_a_terminal_progress_is_plain_lines(no_delay, capsys):
    with show_progress("Working", lambda: (0.25, "10 rows")):
        assert "\x1b" not in wait_for(capsys, "Working: 25%, 10 rows, ")


@pytest.mark.parametrize("fraction", [0.25, None])
def test_on_a_terminal_progress_is_a_bar(no_delay, capsys, monkeypatch, fraction):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    with show_progress("Working on [red]", lambda: (fraction, "10 rows")):
        printed = wait_for(capsys, "10 rows")
    assert "Working on [red]" in printed and "━" in printed


def test_only_the_main_rank_shows_progress(no_delay, capsys, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    with show_progress("Working"):
        time.sleep(0.2)
    assert capsys.readouterr() == ("", "")


def test_quick_work_shows_no_progress(capsys, monkeypatch):
    monkeypatch.setattr(terminal, "PROGRESS_DELAY_SECONDS", 60.0)
    with show_progress("Working"):
        pass
    assert capsys.readouterr() == ("", "")


def test_tokenising_shows_a_row_count_and_loading_from_the_cache_shows_no_progress(
    no_delay, load, capsys, monkeypatch, tmp_path
):
    monkeypatch.setenv("PADLESS_CACHE", str(tmp_path / "cache"))
    rows, finish = [{"prompt": "p", "completion": "c"}] * 3, ExampleWriter.finish

    def finish_once_shown(self, **metadata):
        wait_for(capsys, f"Tokenising {tmp_path / 'rows.jsonl'}: 100%, 3 rows, ")
        finish(self, **metadata)

    monkeypatch.setattr(ExampleWriter, "finish", finish_once_shown)
    load(rows)
    assert not list((tmp_path / "cache").rglob("*.progress"))
    capsys.readouterr()
    load(rows)
    assert capsys.readouterr() == ("", "")


def test_the_main_rank_shows_progress_while_another_rank_tokenises(no_delay, capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("PADLESS_CACHE", str(tmp_path))
    started, shown = Event(), Event()

    def build(folder, report):
        report(0.5, "7 rows")
        started.set()
        shown.wait(60)
        ExampleWriter(folder).finish()

    with ThreadPoolExecutor(2) as pool:
        monkeypatch.setenv("RANK", "1")
        other_rank = pool.submit(examples.get_or_build, "key", "by rank 1", build)
        assert started.wait(30)
        monkeypatch.setenv("RANK", "0")
        main_rank = pool.submit(examples.get_or_build, "key", "by rank 0", None)
        try:
            assert "by rank 1" not in wait_for(capsys, "Tokenising by rank 0: 50%, 7 rows, ")
        finally:
            shown.set()
    assert main_rank.result() == other_rank.result()


@pytest.mark.parametrize("pattern", ["a.jsonl", "a.jsonl.gz", "a.csv", "a.parquet", "a.*"])
def test_the_reported_fraction_follows_the_rows_read(tmp_path, pattern):
    rng = random.Random(0)
    rows = [{"text": rng.randbytes(150).hex()} for _ in range(12_000)]
    lines = "".join(json.dumps(row) + "\n" for row in rows)
    (tmp_path / "a.jsonl").write_text(lines)
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(lines.encode(), compresslevel=1))
    (tmp_path / "a.csv").write_text("\n".join(["text", *(row["text"] for row in rows)]))
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    fractions = []
    source = open_files(str(tmp_path / pattern), DataConfig(), None)
    at_each_row = [fractions[-1] for _ in source.read(fractions.append)]
    assert all(abs(fraction - n / len(at_each_row)) < 0.1 for n, fraction in enumerate(at_each_row))
