"""How evenly the plan loads many ranks, and how a rank's memory falls as ranks are added.

python benchmarks/ranks.py --data FOLDER
"""

import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean, median

import numpy as np
from harness import data_parser, load_examples, print_table, read_jsonl, write_jsonl

from padless.batch import Batch, Sequence
from padless.launch.process import prepare_process
from padless.layout.padding_stats import PaddingStats
from padless.layout.plan import Planner

SEQUENCES_A_RANK = 16
STEPS = 20


def real_groups(data: Path, model: str) -> dict[str, list[tuple[Sequence, ...]]]:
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
            each.sequences for each in load_examples(data / "gsm8k_train.jsonl", "replies", model)
        ],
        "GSM8K groups of 4": [tuple(group) for group in groups.values()],
        "HH-RLHF pairs": [
            each.sequences for each in load_examples(data / "hh_harmless_test.jsonl.gz", "pairs", model)
        ],
    }


def balance(data: Path, model: str) -> Iterator[list[object]]:
    rng = np.random.default_rng(0)
    for name, groups in real_groups(data, model).items():
        for ranks in (8, 64):
            imbalances, seconds = [], []
            for _ in range(STEPS):
                drawn = rng.choice(len(groups), ranks * SEQUENCES_A_RANK // len(groups[0]), replace=False)
                batch = Batch.of((groups[number] for number in drawn), paired="pairs" in name)
                started = time.perf_counter()
                plan = Planner("shared_prefix", 8192, ranks=ranks).plan(batch)
                _ = plan.passes  # which are ordered on first use
                seconds.append(time.perf_counter() - started)
                imbalances.append(PaddingStats.from_plan(plan).metrics()["padding/imbalance"])
            yield [
                name,
                ranks,
                f"{fmean(imbalances):.3f}",
                f"{max(imbalances):.3f}",
                f"{1000 * median(seconds):.1f}",
            ]


def memory(model: str, counts: list[int]) -> Iterator[list[object]]:
    for count in counts:
        with tempfile.TemporaryDirectory() as folder:
            launch = [sys.executable, "-m", "padless", "launch", f"--nproc={count}"]
            overrides = [f"model.name_or_path='{model}'", "debug=smoke", f"hydra.run.dir='{folder}'"]
            recipe = str(Path(__file__).with_name("held_memory.py"))
            subprocess.run([*launch, recipe, *overrides], check=True, stdout=subprocess.DEVNULL)
            last = read_jsonl(Path(folder, "metrics.jsonl"))[-1]
        yield [count, f"{last['held_gib']:.2f}", f"{last['perf/peak_memory_gib']:.2f}"]


def main() -> None:
    parser = data_parser(__doc__)
    parser.add_argument("--nproc", type=int, nargs="*", default=[1, 2, 4])
    arguments = parser.parse_args()
    prepare_process()
    print_table(
        ["data", "ranks", "mean imbalance", "worst", "planning, ms"], balance(arguments.data, arguments.model)
    )
    print_table(
        ["ranks", "weights and optimizer, GiB", "peak, GiB"], memory(arguments.model, arguments.nproc)
    )


if __name__ == "__main__":
    main()
