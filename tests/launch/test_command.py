"""A recipe as a command: its first line, and an output pipe whose reader has gone, as `head` does."""

import sys

import pytest
import yaml

from tests.recipes.forked import Forked
from tests.recipes.lab import finish, start

# Imports all that recipes import, starts one, and reports the modules that are loaded when it first prints.
FIRST_LINE = """
import os, sys
import padless.batch, padless.config, padless.divergence, padless.learner, padless.losses, padless.rollout
from padless.paths import bundled
from padless.run import Run, Step, load_recipe

class Stdout:
    def write(self, text):
        os.write(1, " ".join([text, *sys.modules]).encode())
        os._exit(0)

recipes = {file.stem: load_recipe(file) for file in bundled("recipes").glob("*.py")}
sys.stdout = Stdout()
recipes["grpo"]()
"""
SLOW_IMPORTS = {"transformers", "accelerate", "datasets", "peft", "torch._dynamo", "torch.distributed.fsdp"}


def test_the_first_line_is_printed_before_the_slow_imports(tmp_path):
    printed = finish(start([sys.executable, "-c", FIRST_LINE], tmp_path)).stdout
    assert printed.startswith("Starting grpo") and "torch" in printed.split()
    assert not SLOW_IMPORTS & set(printed.split())


def test_the_printed_config_is_only_yaml(tmp_path):
    printed = finish(Forked([sys.executable, "-m", "padless", "sft", "--cfg", "job", "seed=7"], tmp_path))
    assert yaml.safe_load(printed.stdout)["seed"] == 7 and "Starting" not in printed.stdout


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
def test_help_into_a_closed_pipe_prints_no_error(words, tmp_path):
    assert into_head(tmp_path, *words.split()) == ""


def test_report_and_export_finish_when_stdout_is_a_closed_pipe(lab, tmp_path):
    lab.run("sft", run := tmp_path / "run", "train.max_steps=1", "eval.max_examples=0")
    assert into_head(tmp_path, "report", run) == into_head(tmp_path, "export", run, tmp_path / "to") == ""
    assert (run / "report.html").exists() and (tmp_path / "to" / "config.json").exists()
