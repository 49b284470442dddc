"""What each sampler and layout saves, and what varying shapes cost.

    python benchmarks/padding.py --data FOLDER

Counts are of a whole epoch. Seconds are those of an update of a one-layer slice of the model, averaged over
steps taken evenly from the epoch's smallest to its largest.
"""

from collections.abc import Iterator
from statistics import fmean

import numpy as np
from harness import data_parser, load_examples, print_table
from model_slice import seconds_to_update, sliced_learner
from torch._dynamo.utils import counters

from padless.batch import Batch
from padless.config import SamplerConfig
from padless.data.examples import Examples
from padless.data.samplers import make_sampler
from padless.kernels.compile import Compiler
from padless.launch.process import prepare_process
from padless.layout.microbatch import LAYOUTS
from padless.layout.padding_stats import PaddingStats
from padless.layout.plan import Planner

SEQUENCES = 16  # a step
MAX_TOKENS = 1024


def epoch(examples: Examples, sampler_name: str, paired: bool) -> list[Batch]:
    sampler = make_sampler(SamplerConfig(sampler_name), examples.lengths, SEQUENCES // (1 + paired))
    return [Batch.of_examples((examples[i] for i in sampler.batch(n)), paired) for n in range(len(sampler))]


def savings(examples: Examples, paired: bool, model: str, timed_steps: int) -> Iterator[list[str]]:
    for sampler in ("sequential", "shuffled", "bucketed"):
        batches, cells = epoch(examples, sampler, paired), [sampler]
        for layout in LAYOUTS:
            planner = Planner(layout, MAX_TOKENS)
            steps = [PaddingStats.from_plan(planner.plan(batch)) for batch in batches]
            total, order = sum(steps, PaddingStats()), np.argsort([step.computed for step in steps])
            timed = [batches[part[len(part) // 2]] for part in np.array_split(order, timed_steps)]
            learner = sliced_learner(model, planner)
            seconds_to_update(learner, timed[0])
            seconds = fmean(seconds_to_update(learner, batch) for batch in timed)
            cells.append(f"{total.pad:,} / {total.real / total.computed:.0%} / {seconds:.2f}")
        yield cells


def shape_costs(batches: list[Batch], model: str) -> Iterator[list[str]]:
    for compiled in (False, True):
        learner = sliced_learner(model, Planner("shared_prefix", MAX_TOKENS))
        if compiled:
            learner.weights.module.compiler = Compiler(learner.weights.module)
        first = seconds_to_update(learner, batches[0])
        graphs = counters["stats"]["unique_graphs"]
        new, seen = (fmean(seconds_to_update(learner, batch) for batch in batches[1:]) for _ in range(2))
        later = counters["stats"]["unique_graphs"] - graphs
        yield [
            f"train.compile={str(compiled).lower()}",
            f"{first:.2f}",
            f"{new:.3f}",
            f"{seen:.3f}",
            str(later),
        ]


def main() -> None:
    parser = data_parser(__doc__)
    parser.add_argument("--steps", type=int, default=4, help="timed steps a configuration")
    arguments = parser.parse_args()
    prepare_process()
    gsm8k = load_examples(arguments.data / "gsm8k_train.jsonl", "replies", arguments.model)
    pairs = load_examples(arguments.data / "hh_harmless_test.jsonl.gz", "pairs", arguments.model)
    sets = {f"GSM8K, {rows:,} rows": gsm8k.select(np.arange(rows)) for rows in (500, 2000)} | {
        "HH-RLHF": pairs
    }
    print("Pad tokens / real tokens a computed position / seconds a step")
    for name, examples in sets.items():
        print_table([name, *LAYOUTS], savings(examples, examples is pairs, arguments.model, arguments.steps))
    headings = ["", "first step, s", "new shapes, s", "the same again, s", "later compilations"]
    print_table(
        headings, shape_costs(epoch(sets["GSM8K, 500 rows"], "bucketed", False)[:11], arguments.model)
    )


if __name__ == "__main__":
    main()
