"""Measure the padding and time of each sampler and layout, and the cost of tensor shapes that vary by step.

    python benchmarks/padding.py --data FOLDER

Token counts cover an entire epoch. Times are for an update of a one-layer version of the model, averaged
over steps that are spread evenly from the epoch's smallest step to its largest.
"""

from collections.abc import Iterator
from statistics import fmean

import numpy as np
from harness import build_data_parser, load_examples, print_table
from model_slice import build_one_layer_learner, time_update
from torch._dynamo.utils import counters

from padless.batch import Batch
from padless.config import SamplerConfig
from padless.data.examples import Examples
from padless.data.samplers import make_sampler
from padless.launch.process import prepare_process
from padless.layout.microbatch import LAYOUTS
from padless.layout.padding_stats import PaddingStats
from padless.layout.plan import Planner
from padless.model.compile import Compiler

SEQUENCES_PER_STEP = 16
MAX_TOKENS = 1024


def build_epoch(examples: Examples, sampler_name: str, paired: bool) -> list[Batch]:
    """Return the batches of one epoch, in the named sampler's order."""
    batch_size = SEQUENCES_PER_STEP // 2 if paired else SEQUENCES_PER_STEP
    sampler = make_sampler(SamplerConfig(sampler_name), examples.lengths, batch_size)
    return [Batch.of_examples((examples[i] for i in sampler.batch(n)), paired) for n in range(len(sampler))]


def measure_layouts(examples: Examples, paired: bool, model: str, timed_steps: int) -> Iterator[list[str]]:
    """Yield a table row for each sampler, with the padding and time of each layout."""
    for sampler in ("sequential", "shuffled", "bucketed"):
        batches, cells = build_epoch(examples, sampler, paired), [sampler]
        for layout in LAYOUTS:
            planner = Planner(layout, MAX_TOKENS)
            steps = [PaddingStats.from_plan(planner.plan(batch)) for batch in batches]
            total, order = sum(steps, PaddingStats()), np.argsort([step.computed for step in steps])
            timed = [batches[part[len(part) // 2]] for part in np.array_split(order, timed_steps)]
            learner = build_one_layer_learner(model, planner)
            time_update(learner, timed[0])  # warm-up
            seconds = fmean(time_update(learner, batch) for batch in timed)
            cells.append(f"{total.pad:,} / {total.real / total.computed:.0%} / {seconds:.2f}")
        yield cells


def measure_shape_costs(batches: list[Batch], model: str) -> Iterator[list[str]]:
    """Time updates on new shapes and on repeated shapes. Yield a row for eager and for compiled code."""
    for compiled in (False, True):
        learner = build_one_layer_learner(model, Planner("shared_prefix", MAX_TOKENS))
        if compiled:
            learner.weights.module.compiler = Compiler(learner.weights.module)
        first = time_update(learner, batches[0])
        graphs = counters["stats"]["unique_graphs"]
        new, repeated = (fmean(time_update(learner, batch) for batch in batches[1:]) for _ in range(2))
        recompilations = counters["stats"]["unique_graphs"] - graphs
        yield [
            f"train.compile={str(compiled).lower()}",
            f"{first:.2f}",
            f"{new:.3f}",
            f"{repeated:.3f}",
            str(recompilations),
        ]


def main() -> None:
    parser = build_data_parser(__doc__)
    parser.add_argument("--steps", type=int, default=4, help="timed steps for each sampler and layout")
    arguments = parser.parse_args()
    prepare_process()
    gsm8k = load_examples(arguments.data / "gsm8k_train.jsonl", "replies", arguments.model)
    pairs = load_examples(arguments.data / "hh_harmless_test.jsonl.gz", "pairs", arguments.model)
    datasets = {f"GSM8K, {rows:,} rows": gsm8k.select(np.arange(rows)) for rows in (500, 2000)}
    datasets["HH-RLHF"] = pairs
    print("Each cell: pad tokens / real tokens as a share of computed tokens / seconds per step")
    for name, examples in datasets.items():
        print_table(
            [name, *LAYOUTS], measure_layouts(examples, examples is pairs, arguments.model, arguments.steps)
        )
    headings = [
        "Setting",
        "First step, s",
        "Step with new shapes, s",
        "Step with repeated shapes, s",
        "Later recompilations",
    ]
    print_table(
        headings,
        measure_shape_costs(
            build_epoch(datasets["GSM8K, 500 rows"], "bucketed", False)[:11], arguments.model
        ),
    )


if __name__ == "__main__":
    main()
