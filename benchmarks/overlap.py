"""How much of a step `engine.max_staleness=1` hides, with a slow environment.

padless serve grpo train.precision=fp32 data.max_length=256
python benchmarks/overlap.py --url http://127.0.0.1:8000
"""

import argparse
import os
from collections.abc import Iterator
from pathlib import Path

from harness import SMOLLM2, Run, print_table, run_recipe

PROMPTS, SAMPLES = 4, 4
WARMUP_STEPS = 2  # the first rollout has nothing to overlap with, and the second starts with it


def run(arguments: argparse.Namespace, staleness: int) -> Run:
    overrides = f"""
        engine=vllm engine.url={arguments.url} engine.max_staleness={staleness}
        env=text env.max_turns=2 data=env data.max_length=256 rollout.max_new_tokens=4 rollout.stop=[e,a,o]
        train.batch_size={PROMPTS} rollout.group_size={SAMPLES}
        train.update_epochs={arguments.updates} train.precision={arguments.precision}
        train.max_steps={WARMUP_STEPS + arguments.steps + 1} eval.max_examples=0 checkpoint.every=0
    """
    environment = Path(__file__).with_name("slow_environment.py")
    paths = f"env.path='{environment}'", f"model.name_or_path='{arguments.model}'"
    # The last step starts no rollout, and so has the machine to itself.
    return Run(run_recipe("grpo", [*overrides.split(), *paths]).rows[:-1])


def rows(arguments: argparse.Namespace) -> Iterator[list[object]]:
    for delay in arguments.delays:
        os.environ["DELAY"] = str(delay)
        in_turn, ahead = run(arguments, 0), run(arguments, 1)
        both = in_turn.mean("time/step", WARMUP_STEPS)
        generation = in_turn.mean("time/waiting_for_generation", WARMUP_STEPS)
        training, overlapped = both - generation, ahead.mean("time/step", WARMUP_STEPS)
        longer = max(generation, training)
        yield [f"{ratio:.2f}" for ratio in (generation / training, both / longer, overlapped / longer)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--url", required=True)
    parser.add_argument("--model", default=SMOLLM2)
    parser.add_argument("--precision", default="fp32")
    parser.add_argument(
        "--delays", type=float, nargs="+", default=[1, 4, 10], help="the environment's seconds"
    )
    parser.add_argument("--updates", type=int, default=2, help="in a step")
    parser.add_argument("--steps", type=int, default=6, help="that are timed")
    headings = ["generation / training", "step / the longer, staleness 0", "staleness 1"]
    print_table(headings, rows(parser.parse_args()))


if __name__ == "__main__":
    main()
