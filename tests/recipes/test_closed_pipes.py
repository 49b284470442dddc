"""A command whose reader has gone, as `head` does, still does its work and shows no traceback."""

import sys

import pytest

from tests.recipes.forked import Forked
from tests.recipes.lab import finish

PADLESS_INTO_HEAD = """
import os
from padless.cli import main

reader, writer = os.pipe()
os.dup2(writer, 1)
os.close(reader)
main()
"""


def into_head(folder, *words, fails=False):
    (script := folder / "piped.py").write_text(PADLESS_INTO_HEAD)
    return finish(Forked([sys.executable, str(script), *map(str, words)], folder), fails).stderr


@pytest.mark.parametrize("words", ["--help", "grpo --help", "sft --cfg job"])
def test_help(words, tmp_path):
    assert into_head(tmp_path, *words.split()) == ""


def test_a_report_and_an_export_are_still_written(lab, tmp_path):
    lab.run("sft", run := tmp_path / "run", "train.max_steps=1", "eval.max_examples=0")
    assert into_head(tmp_path, "report", run) == into_head(tmp_path, "export", run, tmp_path / "to") == ""
    assert (run / "report.html").exists() and (tmp_path / "to" / "config.json").exists()
