"""Test whether length bucketing hurts learning, by training with `sampler=shuffled` and `sampler=bucketed`.

    python benchmarks/bucketing.py --data FOLDER

For SFT and GRPO, it prints the final held-out metric of each seed, and the share of padding.
"""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean, stdev

from harness import build_data_parser, print_table, read_jsonl, run_recipe, write_jsonl


def compare_samplers(recipe: str, overrides: list[str], metric: str, seeds: int) -> Iterator[list[str]]:
    """Train with each sampler and seed, and yield one table row for each sampler."""
    for sampler in ("shuffled", "bucketed"):
        runs = [
            run_recipe(recipe, [*overrides, f"sampler={sampler}", f"seed={seed}"]) for seed in range(seeds)
        ]
        finals = [run.rows[-1][metric] for run in runs]
        padding = fmean(run.mean("padding/global_ratio", warmup_steps=0) for run in runs)
        by_seed = ", ".join(f"{final:.4f}" for final in finals)
        yield [sampler, by_seed, f"{fmean(finals):.4f} ± {stdev(finals):.4f}", f"{padding:.1%}"]


def main() -> None:
    parser = build_data_parser(__doc__)
    parser.add_argument("--seeds", type=int, default=3, help="the number of runs with each sampler")
    parser.add_argument("--rows", type=int, default=48, help="GSM8K rows that SFT trains on, 4 per step")
    parser.add_argument(
        "--notes", type=int, default=40, help="prompts of the built-in task that GRPO trains on"
    )
    parser.add_argument("--recipe", choices=["sft", "grpo"], help="run only this recipe")
    arguments = parser.parse_args()
    common = [f"model.name_or_path='{arguments.model}'", "checkpoint.every=0", "eval.every=0"]
    common += ["scheduler.warmup_ratio=0"]

    with tempfile.TemporaryDirectory() as folder:
        rows = read_jsonl(arguments.data / "gsm8k_train.jsonl")[: arguments.rows]
        train, test = write_jsonl(Path(folder, "train.jsonl"), rows), arguments.data / "gsm8k_test.jsonl"
        sft = ["data=file", f"data.path='{train}'", f"data.eval_path='{test}'", "eval.max_examples=16"]
        sft += ["train.batch_size=4", "optimizer.lr=1e-4", "rollout.max_new_tokens=1"]
        grpo = [f"data.size={arguments.notes}", "loss.beta=0"]
        for recipe, overrides, metric in (("sft", sft, "eval/loss"), ("grpo", grpo, "eval/reward")):
            if arguments.recipe in (None, recipe):
                headings = [f"{recipe}, {metric}", "Each seed", "Mean ± sd", "Padding with padding=global"]
                print_table(headings, compare_samplers(recipe, common + overrides, metric, arguments.seeds))


if __name__ == "__main__":
    main()
