"""Time a recipe's steps with a fast path off against the same steps with all on, taking turns.

    python benchmarks/fast_paths.py --data FOLDER --case sft --precision bf16 --off mallopt

Each name after --off is a process of its own. `a+b` turns two off together, and `nothing` shows the noise.
"""

import json
import tempfile
from collections.abc import Iterator
from itertools import count, islice
from pathlib import Path
from statistics import median

from alternate import Ratio, Side, alternate
from harness import LENGTH_REWARD, PADLESS_SIDE, RECIPES, data_parser, print_table, write_jsonl
from switches import SWITCHES
from versus_cases import Row, gsm8k_documents, gsm8k_prompts, gsm8k_solutions, user_turn


def short_rows(_: Path) -> Iterator[Row]:
    for number in count():
        yield {"prompt": user_turn(f"What is {number} plus 30?"), "completion": f"It is {number + 30}."}


def long_rows(data: Path) -> Iterator[Row]:
    for row in gsm8k_documents(data):
        yield row | {"completion": "They are word problems."}


DECODING = ["reward=file", f"reward.path='{LENGTH_REWARD}'", "rollout.group_size=8", "loss.beta=0"]
# The recipe, its rows, how many of them a step takes, and overrides.
CASES = {
    "sft": ("sft", gsm8k_solutions, 3, []),
    "sft_by_row": ("sft", short_rows, 4, ["microbatch=fixed", "microbatch.size=1"]),
    "sft_long": ("sft", long_rows, 1, ["microbatch.max_tokens=512"]),
    "grpo": ("grpo", gsm8k_prompts, 1, [*DECODING, "rollout.max_new_tokens=16", "train.minibatches=1"]),
    "grpo_long": ("grpo", gsm8k_prompts, 2, [*DECODING, "rollout.max_new_tokens=48", "train.minibatches=1"]),
}


def main() -> None:
    parser = data_parser(__doc__)
    parser.add_argument("--case", choices=CASES, required=True)
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="fp32")
    parser.add_argument("--off", nargs="+", required=True, help=", ".join(SWITCHES))
    parser.add_argument("--steps", type=int, default=12, help="timed steps, after one to warm up")
    arguments = parser.parse_args()
    variants = {"on": []} | {names: names.split("+") for names in arguments.off}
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
            words = [json.dumps({"off": off}), *command, f"hydra.run.dir='{run_folder}'"]
            sides[name] = Side(PADLESS_SIDE, words, run_folder, environment={})
        all_seconds, runs = alternate(sides, steps)
    seconds = {name: each[1:] for name, each in all_seconds.items()}

    print_table(
        ["Off", "Seconds a step", "Off / on (quartiles)", "Steps slower than on", "Peak GiB"],
        (
            [
                name,
                f"{median(seconds[name]):.2f}",
                ratio := Ratio.of(seconds[name], seconds["on"]),
                f"{sum(each > 1 for each in ratio.each)} of {arguments.steps}",
                f"{runs[name].peak_memory_gib:.2f}",
            ]
            for name in sides
        ),
    )


if __name__ == "__main__":
    main()
