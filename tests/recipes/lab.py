"""Runs recipes on a tiny model and seven rows, and reads what they wrote.

A run on one rank takes place in the test's own process. Only a run that needs a process gets one.
"""

import json
import os
import re
import shlex
import subprocess
import sys
import time
from functools import cached_property
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.recipes.forked import Forked, ForkedRanks
from tests.recipes.in_process import run_in_process
from tests.tiny import VOCABULARY, save_tiny

ROOT = Path(__file__).parents[2]
PRETEND_GPU = ROOT / "tests/pretend_gpu/__main__.py"
RANK = Path(__file__).with_name("rank.py")
RECIPES = ("sft", "dpo", "grpo", "ppo")
WORDS = "Which city does this note mention? Answer with one word."
ROWS = [
    {"prompt": f"{WORDS * (1 + n % 3)} {n}", "completion": WORDS[n : 4 * n + 3], "rejected": "no" * (n + 1)}
    for n in range(7)
]
# A reward that varies within a group even for a random model. A file `slow` or `broken` stalls or breaks it.
REWARD = """
import os, pathlib, time

def reward(prompt, completion, completion_ids, **row):
    here = pathlib.Path.cwd()
    if (here / "slow").exists():
        (here / "waiting").touch()
        time.sleep(50)
    if (here / "broken").exists() and os.environ.get("RANK", "1") == "1":
        raise KeyError("the reward is broken")
    return sum(completion_ids) % 7 / 6
"""
TIMINGS = ("time/", "perf/")


class Lab:
    """A tiny model, a dataset and a reward file, with the overrides that make a recipe use them."""

    def __init__(self, folder, model):
        self.folder, self.model = folder, model
        self.rows = write_rows(folder / "rows.jsonl", [row | {"chosen": row["completion"]} for row in ROWS])
        self.reward = folder / "reward.py"
        self.reward.write_text(REWARD)

    @cached_property
    def teacher(self):
        """A teacher model that is wider than the policy, of another family, and has a padded vocabulary."""
        return save_tiny(self.folder / "teacher", "qwen3", seed=1, hidden_size=48, vocab_size=VOCABULARY + 20)

    def settings(self, recipe):
        """Return overrides for an awkward run: an odd batch, a last batch of one, and uneven microbatches."""
        common = [
            f"model.name_or_path={self.model}",
            "data=file",
            f"data.path={self.rows}",
            f"data.eval_path={self.rows}",
        ]
        common += [
            "train.batch_size=3",
            "train.max_steps=3",
            "train.precision=fp32",
            "microbatch.max_tokens=100",
        ]
        # A large epsilon keeps Adam from blowing rounding errors up to whole steps.
        common += [
            "optimizer.lr=1e-3",
            "optimizer.eps=1e-4",
            "eval.max_examples=3",
            "rollout.max_new_tokens=5",
            "scheduler.warmup_ratio=0",
        ]
        rl = ["reward=file", f"reward.path={self.reward}", "rollout.group_size=3"]
        if recipe == "ppo":
            rl.append("loss.critic_warmup_steps=0")
        if recipe == "distill":
            return [*common, f"teacher.name_or_path={self.teacher}", "rollout.group_size=2"]
        return common + (rl if recipe in ("grpo", "ppo") else [])

    def command(self, recipe, folder, *overrides, launch=None, script=None, gpu=None, runner=None):
        """Return a run's command, which ends with its folder.

        `launch` and `gpu` are the flags of launch.sh and of the pretend GPU. `runner` is a script that
        takes the recipe's file as its first argument.
        """
        words = [ROOT / "launch.sh", *launch.split()] if launch else [sys.executable]
        if gpu is not None:
            words += [PRETEND_GPU, *gpu.split()]
        if runner:
            words.append(runner)
        words.append(script or ROOT / "recipes" / f"{recipe}.py")
        by_key = {text.partition("=")[0]: text for text in (*self.settings(recipe), *overrides)}
        if by_key.pop("-m", None):
            return [*map(str, words), "-m", *by_key.values(), f"hydra.sweep.dir={folder}"]
        return [*map(str, words), *by_key.values(), f"hydra.run.dir={folder}"]

    def start(self, recipe, folder, *overrides, ranks=None, **how):
        """Start a run in processes of its own, and return an object like `subprocess.Popen`."""
        command = self.command(recipe, folder, *overrides, **how)
        if ranks:
            return ForkedRanks(command, folder.parent, ranks)
        return start(command, folder.parent) if how.get("launch") else Forked(command, folder.parent)

    def run(self, recipe, folder, *overrides, fails=False, script=None, process=False, **how):
        """Run a recipe to its end, and return its output as a `CompletedProcess`.

        The run takes place in this process, unless it needs `ranks` or a `gpu`, which are forked. It goes
        through the real command if it is a sweep, has `launch`, is forked and `fails`, or `process` is true.
        """
        is_forked = any(value is not None for value in how.values())
        if process or "-m" in overrides or how.get("launch") or (is_forked and fails):
            return finish(self.start(recipe, folder, *overrides, script=script, **how), fails)
        if is_forked:
            return finish(self.start(recipe, folder, *overrides, script=script, runner=RANK, **how))
        return run_in_process(self.command(recipe, folder, *overrides, script=script), folder.parent, fails)


def start(command, cwd, **options):
    """Start a real subprocess. It imports torch anew, so prefer `Forked`."""
    environment = os.environ | {"PYTHON": sys.executable} | options.pop("env", {})
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "stdin": subprocess.DEVNULL}
    return subprocess.Popen(command, cwd=cwd, env=environment, text=True, **pipes, **options)


def finish(process, fails=False):
    """Wait for a process, check that it failed only if `fails`, and return its output."""
    try:
        stdout, stderr = process.communicate(timeout=400)
    finally:
        process.kill()
    assert bool(process.returncode) == fails, f"status {process.returncode}\n{stdout}\n{stderr}"
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


def follow(output, cwd, fails=False):
    """Run the command on the last line of a run's output."""
    _, *arguments = shlex.split(output.strip().splitlines()[-1])
    if "-m" in arguments:
        return finish(Forked([sys.executable, *arguments], cwd), fails)
    return run_in_process([sys.executable, *arguments], cwd, fails)


def edited(recipe, old, new, folder):
    """Copy a bundled recipe into `folder` with one replacement, and return the copy's path."""
    text = (ROOT / "recipes" / f"{recipe}.py").read_text()
    assert text.count(old) == 1
    (script := folder / f"{recipe}.py").write_text(text.replace(old, new))
    return script


def wait_for(condition, process):
    deadline = time.monotonic() + 200
    while not condition():
        assert process.poll() is None, process.communicate()
        assert time.monotonic() < deadline
        time.sleep(0.002)


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def lines(folder, name="metrics.jsonl"):
    """Return the rows of a JSON Lines file in `folder`."""
    return [json.loads(line) for line in (folder / name).read_text().splitlines()]


def card_counts(result):
    """Return the counts that each rank's pretend GPU printed, in the order of the ranks."""
    cards = map(json.loads, re.findall(r'{"rank": .*?}', result.stdout))
    return sorted(cards, key=lambda card: card["rank"])


def logged_steps(folder):
    file = folder / "metrics.jsonl"
    return file.read_text().count("\n") - 1 if file.exists() else -1


def read_metrics(folder, *ignored):
    """Return each step's metrics, without timings or names that start with one of `ignored`."""
    return [
        {k: v for k, v in line.items() if not k.startswith((*TIMINGS, *ignored))} for line in lines(folder)
    ]


def weights(folder):
    return load_file(folder / "model.safetensors")


def assert_same_run(actual, expected):
    """Assert that two runs have the same metrics and weights up to rounding, whatever their layouts."""
    ours, theirs = (read_metrics(folder, "padding/") for folder in (actual, expected))
    assert any(line.get("train/grad_norm", 0) > 0.01 for line in theirs)
    for line, wanted in zip(ours, theirs, strict=True):
        assert line == pytest.approx(wanted, rel=1e-3, abs=2e-5)
    torch.testing.assert_close(weights(actual / "model"), weights(expected / "model"), atol=2e-5, rtol=0)


def assert_identical(actual, expected):
    assert read_metrics(actual) == read_metrics(expected)
    torch.testing.assert_close(weights(actual / "model"), weights(expected / "model"), rtol=0, atol=0)
    for name in ("samples.jsonl", "eval_samples.jsonl"):
        if (expected / name).exists():
            assert lines(actual, name) == lines(expected, name)


def saved(run):
    """Return the names of a run's checkpoints."""
    return sorted(path.name for path in run.glob("checkpoints/step_*"))
