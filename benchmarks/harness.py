"""What the benchmarks share: a run in a process of its own, and a description of the machine."""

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
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

# Freed tensors stay in the process, so that no step pays for page faults again.
ALLOCATOR = {
    "MALLOC_MMAP_THRESHOLD_": str(2**32),
    "MALLOC_TRIM_THRESHOLD_": str(2**36),
}
NO_REPORTING = {"HF_HUB_DISABLE_TELEMETRY": "1", "WANDB_MODE": "offline"}


@dataclass(frozen=True)
class Run:
    """The training steps of a `metrics.jsonl`, in order."""

    rows: list[dict[str, Any]]

    @property
    def peak_memory_gib(self) -> float:
        return max(row["perf/peak_memory_gib"] for row in self.rows)

    def mean(self, metric: str, warmup_steps: int = 1) -> float:
        return fmean(row[metric] for row in self.rows[warmup_steps:])


def write_jsonl(path: Path, rows: Iterable[dict[str, Any]]) -> Path:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path


def read_jsonl(path: Path) -> list[dict[str, Any]]:
    with path.open(encoding="utf-8") as lines:
        return [json.loads(line) for line in lines]


def read_run(folder: Path) -> Run:
    return Run([row for row in read_jsonl(folder / "metrics.jsonl") if "perf/peak_memory_gib" in row])


def command_and_environment(
    script: Path, arguments: Sequence[str], variables: Mapping[str, str]
) -> tuple[list[str], dict[str, str]]:
    threads = {"OMP_NUM_THREADS": str(torch.get_num_threads())}
    return [sys.executable, str(script), *arguments], {**os.environ, **NO_REPORTING, **threads, **variables}


def run_script(script: Path, arguments: Sequence[str], run_folder: Path) -> Run:
    """Run a script that writes `metrics.jsonl` into `run_folder`. Its output is shown only if it fails."""
    command, environment = command_and_environment(script, arguments, ALLOCATOR)
    process = subprocess.run(
        command,
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    if process.returncode:
        raise RuntimeError(f"{script.name} exited with {process.returncode}:\n{process.stdout[-4000:]}")
    return read_run(run_folder)


def run_recipe(recipe: str, overrides: Sequence[str], through: Sequence[str] = ()) -> Run:
    """Run `recipes/<recipe>.py` in a run folder that is then removed. `through` is a script to start it."""
    with tempfile.TemporaryDirectory() as folder:
        script, *arguments = *through, str(RECIPES / f"{recipe}.py"), *overrides, f"hydra.run.dir='{folder}'"
        return run_script(Path(script), arguments, Path(folder))


def cpu_name() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.processor())


def resolve_precision(precision: str) -> str:
    """`auto` is bf16 only where the hardware has it: emulated, it is many times slower than fp32."""
    return "bf16" if compute_dtype(precision, torch.device(DEVICE)) == torch.bfloat16 else "fp32"


def describe_hardware() -> dict[str, Any]:
    return {
        "cpu": cpu_name(),
        "gpu": torch.cuda.get_device_name() if DEVICE == "cuda" else None,
        "threads": torch.get_num_threads(),
        "allocator": ALLOCATOR,
        "versions": {package: version(package) for package in ("padless", "torch", "transformers")},
    }


def measure_matmul_flops(precision: str, seconds: float = 2.0) -> float:
    """The best rate, in FLOP/s, that square matrix products reach within about `seconds`."""
    size = 8192 if DEVICE == "cuda" else 1536
    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    left, right, product = torch.randn(3, size, size, dtype=dtype, device=DEVICE)
    fastest = float("inf")
    deadline = time.perf_counter() + seconds
    while (start := time.perf_counter()) < deadline:
        torch.mm(left, right, out=product)
        if DEVICE == "cuda":
            torch.cuda.synchronize()
        fastest = min(fastest, time.perf_counter() - start)
    return 2 * size**3 / fastest


def data_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, required=True, help="the folder with the data files")
    parser.add_argument("--model", default=SMOLLM2)
    return parser


def load_examples(path: Path, kind: Kind, model: str) -> Examples:
    data = DataConfig("file", str(path))
    return load_data(data, load_chat_tokenizer(ModelConfig(model), data), kind, 0, data.max_length).train


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """As Markdown, a row at a time."""
    print(f"\n| {' | '.join(headings)} |\n{'|---' * len(headings)}|", flush=True)
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)
