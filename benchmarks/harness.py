"""Helpers that the benchmarks share: running a recipe in a subprocess, reading its metrics, and printing."""

import argparse
import json
import os
import platform
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

from padless.batch import Kind
from padless.chat.tokenizer import load_chat_tokenizer
from padless.config import DataConfig, ModelConfig
from padless.data.examples import Examples
from padless.data.load import load_data
from padless.model.loading import compute_dtype

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
LENGTH_REWARD = Path(__file__).with_name("length_reward.py")
PADLESS_SIDE = Path(__file__).with_name("padless_side.py")
RECIPES = Path(__file__).resolve().parents[1] / "recipes"
DATA_HELP = "the folder with the GSM8K and HH-RLHF files that docs/benchmarks.md lists"
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

# These make glibc keep the pages of freed tensors, so that later steps do not fault them in again.
MALLOC_SETTINGS = {
    "MALLOC_MMAP_THRESHOLD_": str(2**32),
    "MALLOC_TRIM_THRESHOLD_": str(2**36),
}
NO_REPORTING = {"HF_HUB_DISABLE_TELEMETRY": "1", "WANDB_MODE": "offline"}


def patch(owner: object, name: str, value: object) -> None:
    """Replace an existing attribute for the rest of the process, or raise if there is none.

    A plain assignment to a renamed attribute would have no effect, and the benchmark would report a false
    result.
    """
    if not hasattr(owner, name):
        raise AttributeError(
            f"Cannot patch `{name}`, because {owner!r} has no such attribute. Was it renamed?"
        )
    setattr(owner, name, value)


@dataclass(frozen=True)
class RunMetrics:
    """The metrics of a finished run: one row of its `metrics.jsonl` for each training step, in order."""

    rows: list[dict[str, Any]]

    @property
    def peak_memory_gib(self) -> float:
        return max(row["perf/peak_memory_gib"] for row in self.rows)

    def mean(self, metric: str, warmup_steps: int = 1) -> float:
        """Return the mean of a metric over the steps after the warm-up."""
        return fmean(row[metric] for row in self.rows[warmup_steps:])


def write_jsonl(path: Path, rows: Iterable[dict[str, Any]]) -> Path:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path


def read_jsonl(path: Path) -> list[dict[str, Any]]:
    with path.open(encoding="utf-8") as lines:
        return [json.loads(line) for line in lines]


def read_metrics(folder: Path) -> RunMetrics:
    """Read the training steps' rows from the `metrics.jsonl` in a run folder."""
    return RunMetrics([row for row in read_jsonl(folder / "metrics.jsonl") if "perf/peak_memory_gib" in row])


def build_command(
    script: Path, arguments: Sequence[str], variables: Mapping[str, str]
) -> tuple[list[str], dict[str, str]]:
    """Return the command and environment that run a Python script with this process's thread count."""
    threads = {"OMP_NUM_THREADS": str(torch.get_num_threads())}
    return [sys.executable, str(script), *arguments], {**os.environ, **NO_REPORTING, **threads, **variables}


def run_recipe(recipe: str, overrides: Sequence[str]) -> RunMetrics:
    """Run `recipes/<recipe>.py` in a subprocess, in a temporary run folder, and return its metrics.

    The recipe's output is shown only if it fails.
    """
    script = RECIPES / f"{recipe}.py"
    with tempfile.TemporaryDirectory() as folder:
        command, environment = build_command(
            script, [*overrides, f"hydra.run.dir='{folder}'"], MALLOC_SETTINGS
        )
        process = subprocess.run(
            command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )
        if process.returncode:
            raise RuntimeError(f"{script.name} exited with {process.returncode}:\n{process.stdout[-4000:]}")
        return read_metrics(Path(folder))


def cpu_name() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.processor())


def resolve_precision(precision: str) -> str:
    """Return `bf16` or `fp32` for a `train.precision` value.

    `auto` gives bf16 only on hardware that supports it, because emulated bf16 is many times slower than fp32.
    """
    return "bf16" if compute_dtype(precision, torch.device(DEVICE)) == torch.bfloat16 else "fp32"


def describe_hardware() -> dict[str, Any]:
    """Return the processors, thread count, malloc settings and library versions, to store with a result."""
    return {
        "cpu": cpu_name(),
        "gpu": torch.cuda.get_device_name() if DEVICE == "cuda" else None,
        "threads": torch.get_num_threads(),
        "allocator": MALLOC_SETTINGS,
        "versions": {package: version(package) for package in ("padless", "torch", "transformers")},
    }


def measure_matmul_flops(precision: str, seconds: float = 2.0) -> float:
    """Return the best FLOP/s that large square matmuls reach on this machine within about `seconds`."""
    size = 8192 if DEVICE == "cuda" else 1536
    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    left, right, result = torch.randn(3, size, size, dtype=dtype, device=DEVICE)
    fastest = float("inf")
    deadline = time.perf_counter() + seconds
    while (start := time.perf_counter()) < deadline:
        torch.mm(left, right, out=result)
        if DEVICE == "cuda":
            torch.cuda.synchronize()
        fastest = min(fastest, time.perf_counter() - start)
    return 2 * size**3 / fastest


def build_parser(description: str | None) -> argparse.ArgumentParser:
    """Return an argument parser that keeps the line breaks of `description`."""
    return argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )


def build_model_parser(description: str | None) -> argparse.ArgumentParser:
    """Return an argument parser with `--model`."""
    parser = build_parser(description)
    parser.add_argument("--model", default=SMOLLM2, help="a Hub name or a folder (default: %(default)s)")
    return parser


def build_data_parser(description: str | None) -> argparse.ArgumentParser:
    """Return an argument parser with `--model` and a required `--data`."""
    parser = build_model_parser(description)
    parser.add_argument("--data", type=Path, required=True, help=DATA_HELP)
    return parser


def data_folder(name: str) -> Path:
    """Parse a `--data` argument, whose folder must hold GSM8K's training file and HH-RLHF's test file."""
    for file in ("gsm8k_train.jsonl", "hh_harmless_test.jsonl.gz"):
        if not Path(name, file).is_file():
            raise argparse.ArgumentTypeError(f"{name} has no {file}.")
    return Path(name)


def load_examples(path: Path, kind: Kind, model: str) -> Examples:
    """Load and tokenise a data file as a recipe would, and return its training examples."""
    data = DataConfig("file", str(path))
    return load_data(data, load_chat_tokenizer(ModelConfig(model), data), kind, 0, data.max_length).train


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a Markdown table, each row as soon as `rows` yields it."""
    print(f"\n| {' | '.join(headings)} |\n{'|---' * len(headings)}|", flush=True)
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)
