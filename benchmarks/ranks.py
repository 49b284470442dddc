"""Measure how evenly the planner spreads work over many ranks, and how FSDP's memory per rank scales.

    python benchmarks/ranks.py --data FOLDER

Imbalance is the busiest rank's estimated work divided by the mean. It comes from plans alone. Memory comes
from short SFT runs in real processes.
"""

import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean, median

import numpy as np
from harness import build_data_parser, load_examples, print_table, read_jsonl, write_jsonl

from padless.batch import Batch, Sequence
from padless.launch.process import prepare_process
from padless.layout.padding_stats import PaddingStats
from padless.layout.plan import Planner

SEQUENCES_PER_RANK = 16
STEPS = 20


def load_groups(data: Path, model: str) -> dict[str, list[tuple[Sequence, ...]]]:
    """Return three tokenised datasets by name, each as groups of sequences that share a prompt."""
    solutions = [
        {"prompt": problem["question"], "completion": sample["solution"]}
        for problem in read_jsonl(data / "gsm8k_model_solutions.jsonl")
        for sample in problem.values()
        if isinstance(sample, dict)
    ]
    with tempfile.TemporaryDirectory() as folder:
        sampled = load_examples(write_jsonl(Path(folder, "solutions.jsonl"), solutions), "replies", model)
    groups: dict[bytes, list[Sequence]] = {}
    for (sequence,) in (example.sequences for example in sampled):
        groups.setdefault(sequence.tokens[: sequence.prompt_length].tobytes(), []).append(sequence)
    return {
        "GSM8K rows": [
            example.sequences for example in load_examples(data / "gsm8k_train.jsonl", "replies", model)
        ],
        "GSM8K groups of 4": [tuple(group) for group in groups.values()],
        "HH-RLHF pairs": [
            example.sequences for example in load_examples(data / "hh_harmless_test.jsonl.gz", "pairs", model)
        ],
    }


def measure_balance(data: Path, model: str) -> Iterator[list[object]]:
    """Plan random steps of each dataset for 8 and 64 ranks, and yield a table row for each setting."""
    rng = np.random.default_rng(0)
    for name, groups in load_groups(data, model).items():
        for ranks in (8, 64):
            imbalances, seconds = [], []
            for _ in range(STEPS):
                drawn = rng.choice(len(groups), ranks * SEQUENCES_PER_RANK // len(groups[0]), replace=False)
                batch = Batch.of((groups[number] for number in drawn), paired="pairs" in name)
                started = time.perf_counter()
                plan = Planner("shared_prefix", 8192, ranks=ranks).plan(batch)
                _ = plan.passes  # computed lazily, and part of the planning time
                seconds.append(time.perf_counter() - started)
                imbalances.append(PaddingStats.from_plan(plan).metrics()["padding/imbalance"])
            yield [
                name,
                ranks,
                f"{fmean(imbalances):.3f}",
                f"{max(imbalances):.3f}",
                f"{1000 * median(seconds):.1f}",
            ]


def measure_memory(model: str, world_sizes: list[int]) -> Iterator[list[object]]:
    """Run SFT on each number of ranks, and yield a table row with the fullest rank's memory."""
    for world_size in world_sizes:
        with tempfile.TemporaryDirectory() as folder:
            launch = [sys.executable, "-m", "padless", "launch", f"--nproc={world_size}"]
            overrides = [f"model.name_or_path='{model}'", "debug=smoke", f"hydra.run.dir='{folder}'"]
            recipe = str(Path(__file__).with_name("state_memory_recipe.py"))
            subprocess.run([*launch, recipe, *overrides], check=True, stdout=subprocess.DEVNULL)
            last = read_jsonl(Path(folder, "metrics.jsonl"))[-1]
        yield [world_size, f"{last['state_gib']:.2f}", f"{last['perf/peak_memory_gib']:.2f}"]


def main() -> None:
    parser = build_data_parser(__doc__)
    parser.add_argument(
        "--nproc",
        type=int,
        nargs="*",
        default=[1, 2, 4],
        help="the numbers of ranks at which to measure memory",
    )
    arguments = parser.parse_args()
    prepare_process()
    print_table(
        ["Data", "Ranks", "Mean imbalance", "Worst imbalance", "Planning time, ms"],
        measure_balance(arguments.data, arguments.model),
    )
    print_table(
        ["Ranks", "Weights and optimizer state, GiB", "Peak, GiB"],
        measure_memory(arguments.model, arguments.nproc),
    )


if __name__ == "__main__":
    main()
