"""Measure what a CPU fast path gains, by timing a recipe's steps with the path off and with all paths on.

    python benchmarks/fast_paths.py --data FOLDER --case sft --precision bf16 --off mallopt

Each name after --off runs in its own process, and the processes take turns, one step each. `a+b` turns two
paths off together, and `nothing` shows the timing noise. `switches.py` describes the paths.
"""

import json
import tempfile
from collections.abc import Iterator
from itertools import count, islice
from pathlib import Path
from statistics import median

from alternate import Ratio, Side, alternate
from harness import LENGTH_REWARD, PADLESS_SIDE, RECIPES, build_data_parser, print_table, write_jsonl
from switches import SWITCHES
from versus_cases import Row, gsm8k_documents, gsm8k_prompts, gsm8k_solutions, user_turn


def short_rows(_: Path) -> Iterator[Row]:
    """Yield an endless series of short additions, as SFT rows."""
    for number in count():
        yield {"prompt": user_turn(f"What is {number} plus 30?"), "completion": f"It is {number + 30}."}


def long_rows(data: Path) -> Iterator[Row]:
    """Yield SFT rows that have a long document as the prompt and a short reply."""
    for row in gsm8k_documents(data):
        yield row | {"completion": "They are word problems."}


GRPO_OVERRIDES = ["reward=file", f"reward.path='{LENGTH_REWARD}'", "rollout.group_size=8", "loss.beta=0"]
# For each case: the recipe, the function that reads its rows, the rows per step, and further overrides.
CASES = {
    "sft": ("sft", gsm8k_solutions, 3, []),
    "sft_by_row": ("sft", short_rows, 4, ["microbatch=fixed", "microbatch.size=1"]),
    "sft_long": ("sft", long_rows, 1, ["microbatch.max_tokens=512"]),
    "grpo": ("grpo", gsm8k_prompts, 1, [*GRPO_OVERRIDES, "rollout.max_new_tokens=16", "train.minibatches=1"]),
    "grpo_long": (
        "grpo",
        gsm8k_prompts,
        2,
        [*GRPO_OVERRIDES, "rollout.max_new_tokens=48", "train.minibatches=1"],
    ),
}


def main() -> None:
    parser = build_data_parser(__doc__)
    parser.add_argument("--case", choices=CASES, required=True, help="the workload")
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="fp32", help="train.precision")
    parser.add_argument("--off", nargs="+", required=True, help=f"any of: {', '.join(SWITCHES)}")
    parser.add_argument("--steps", type=int, default=12, help="timed steps, after one warm-up step")
    arguments = parser.parse_args()
    variants: dict[str, list[str]] = {"on": []}
    variants |= {names: names.split("+") for names in arguments.off}
    if unknown := {name for names in variants.values() for name in names} - set(SWITCHES):
        parser.error(f"--off takes {', '.join(SWITCHES)}, not {', '.join(unknown)}.")
    recipe, read_rows, batch_size, overrides = CASES[arguments.case]

    with tempfile.TemporaryDirectory() as folder:
        steps = arguments.steps + 1
        rows = write_jsonl(Path(folder, "rows.jsonl"), islice(read_rows(arguments.data), steps * batch_size))
        command = [
            str(RECIPES / f"{recipe}.py"),
            f"model.name_or_path='{arguments.model}'",
            "data=file",
            f"data.path='{rows}'",
            "sampler=sequential",
            f"train.batch_size={batch_size}",
            f"train.max_steps={steps}",
            f"train.precision={arguments.precision}",
            "optimizer.lr=1e-6",
            "checkpoint.every=0",
            *overrides,
        ]
        sides = {}
        for name, off in variants.items():
            run_folder = Path(folder, name)
            side_arguments = [json.dumps({"off": off}), *command, f"hydra.run.dir='{run_folder}'"]
            sides[name] = Side(PADLESS_SIDE, side_arguments, run_folder, environment={})
        all_seconds, runs = alternate(sides, steps)
    seconds = {name: times[1:] for name, times in all_seconds.items()}

    table = []
    for name in sides:
        ratio = Ratio.from_seconds(seconds[name], seconds["on"])
        slower_steps = sum(step_ratio > 1 for step_ratio in ratio.each)
        table.append(
            [
                name,
                f"{median(seconds[name]):.2f}",
                ratio,
                f"{slower_steps} of {arguments.steps}",
                f"{runs[name].peak_memory_gib:.2f}",
            ]
        )
    headings = ["--off", "Seconds per step", "Time off / on (quartiles)", "Steps slower than on", "Peak GiB"]
    print_table(headings, table)


if __name__ == "__main__":
    main()
