"""Measure how well `engine.max_staleness=1` overlaps generation with training, on a slow environment.

    padless serve grpo train.precision=fp32 data.max_length=256
    python benchmarks/overlap.py --url http://127.0.0.1:8000

With perfect overlap, a step takes as long as the slower of generation and training.
"""

import argparse
import os
from collections.abc import Iterator
from pathlib import Path

from harness import RunMetrics, build_model_parser, print_table, run_recipe

PROMPTS, SAMPLES = 4, 4
WARMUP_STEPS = 2  # the first two rollouts start together, before there is any training to overlap with


def run_grpo(arguments: argparse.Namespace, staleness: int) -> RunMetrics:
    """Run GRPO against the vLLM server at the given `engine.max_staleness`, and return its metrics."""
    overrides = f"""
        engine=vllm engine.url={arguments.url} engine.max_staleness={staleness}
        env=text env.max_turns=2 data=env data.max_length=256 rollout.max_new_tokens=4 rollout.stop=[e,a,o]
        train.batch_size={PROMPTS} rollout.group_size={SAMPLES}
        train.update_epochs={arguments.updates} train.precision={arguments.precision}
        train.max_steps={WARMUP_STEPS + arguments.steps + 1} eval.max_examples=0 checkpoint.every=0
    """
    environment = Path(__file__).with_name("slow_environment.py")
    paths = f"env.path='{environment}'", f"model.name_or_path='{arguments.model}'"
    # Drop the last step: it starts no rollout, so nothing overlaps with it.
    return RunMetrics(run_recipe("grpo", [*overrides.split(), *paths]).rows[:-1])


def measure_overlap(arguments: argparse.Namespace) -> Iterator[list[object]]:
    """Yield a table row for each delay, from one run at staleness 0 and one at staleness 1."""
    for delay in arguments.delays:
        os.environ["DELAY"] = str(delay)
        synchronous, asynchronous = run_grpo(arguments, 0), run_grpo(arguments, 1)
        serial = synchronous.mean("time/step", WARMUP_STEPS)
        generation = synchronous.mean("time/waiting_for_generation", WARMUP_STEPS)
        training, overlapped = serial - generation, asynchronous.mean("time/step", WARMUP_STEPS)
        longer = max(generation, training)
        yield [f"{ratio:.2f}" for ratio in (generation / training, serial / longer, overlapped / longer)]


def main() -> None:
    parser = build_model_parser(__doc__)
    parser.add_argument("--url", required=True, help="the address of the vLLM server")
    parser.add_argument("--precision", default="fp32", help="train.precision")
    parser.add_argument(
        "--delays",
        type=float,
        nargs="+",
        default=[1, 4, 10],
        help="seconds that the environment takes to reset",
    )
    parser.add_argument("--updates", type=int, default=2, help="updates per step")
    parser.add_argument("--steps", type=int, default=6, help="timed steps")
    headings = [
        "Generation time / training time",
        "Step time / the longer of the two, at staleness 0",
        "The same ratio at staleness 1",
    ]
    print_table(headings, measure_overlap(parser.parse_args()))


if __name__ == "__main__":
    main()
