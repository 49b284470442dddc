"""Count the GPU work of an update at full size, with no GPU, and model its time on an H100.

    python benchmarks/gpu_cost.py --json OUT [--data FOLDER]

padless's own learner runs on torch's meta device, in bf16, at the default token budget, with the optimizer's
step. Compiled regions are counted from what Inductor schedules for an H100. The counts are exact for that
trace. The times are modelled, from the constants that are printed first.

The peer is the same compiled code with padding=packed, which is what a tuned trainer without sharing runs.
FOLDER holds `gsm8k_train.jsonl` and `hh_harmless_test.jsonl.gz`, which are tokenised as for SmolLM2. Without
it, random tokens with about those data sets' lengths stand in.
"""

import argparse
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import transformers
from gpu_cases import CASES, Case
from gpu_command import case_parser, run_cases

from padless.batch import Batch
from padless.selftest.cost import H100, Cost, CountingBackend, WorkCounter, meta_ranks, slowest_rank_seconds
from padless.selftest.cost.learners import H100Run

COLUMNS = {
    "Launches": "launches",
    "GB": "gigabytes",
    "TFLOP": "teraflops",
    "ms": "milliseconds",
    "Eager, ms": "eager_milliseconds",
    "Peer, ms": "peer_milliseconds",
}


class Traced:
    """A case's work on each of its ranks."""

    def __init__(self, case: Case, batch: Batch, layout: str, backend: CountingBackend | None) -> None:
        self.counters = []
        for rank in range(case.ranks):
            with meta_ranks(rank, case.ranks) as ranks:
                run = H100Run(case.cfg, case.model, ranks, layout, backend)
                work = case.work(run, policy := run.policy(), batch)
                with WorkCounter() as counter:
                    # Ranks wait for each other in every pass.
                    policy.weights.module.register_forward_pre_hook(lambda *_, lap=counter.lap: lap())
                    work()
            self.counters.append(counter)
        self.budget, self.passes = run.planner.max_tokens, len(run.planner.plan(batch).passes[0])

    @property
    def busiest(self) -> Cost:
        return max((counter.cost() for counter in self.counters), key=lambda cost: cost.seconds)

    def milliseconds(self, **hardware: Any) -> float:
        return 1e3 * slowest_rank_seconds(each.laps(replace(H100, **hardware)) for each in self.counters)


def figures_of(case: Case, arguments: argparse.Namespace, backend: CountingBackend) -> dict[str, Any]:
    batch = case.batch(arguments.data)
    traced = Traced(case, batch, "shared_prefix", backend)
    cost = traced.busiest
    if arguments.profile:
        print(cost.table(), flush=True)
    figures = {
        "launches": cost.compute.launches,
        "gigabytes": cost.compute.bytes / 1e9,
        "teraflops": cost.compute.flops / 1e12,
        "milliseconds": traced.milliseconds(),
        "flash_attention_3_milliseconds": traced.milliseconds(flash_attention=3),
        "milliseconds_by_kind": {kind: 1e3 * total.seconds for kind, total in cost.by_kind.items()},
        "collectives": {
            name: {"count": total.launches, "gigabytes": total.bytes / 1e9}
            for name, total in cost.collectives.items()
        },
        "tokens": sum(len(sequence.tokens) for sequence in batch.sequences),
        "max_tokens": traced.budget,
        "passes": traced.passes,
    }
    if case.ranks > 1:
        figures["waiting_milliseconds"] = figures["milliseconds"] - 1e3 * cost.compute.seconds
        figures["pcie_milliseconds"] = traced.milliseconds(link="pcie")
    if case.has_peer:
        figures["peer_milliseconds"] = Traced(case, batch, "packed", backend).milliseconds()
    if arguments.eager:
        figures["eager_milliseconds"] = Traced(case, batch, "shared_prefix", None).milliseconds()
    return figures


def main() -> None:
    parser = case_parser(__doc__, list(CASES))
    parser.add_argument("--eager", action="store_true", help="also count train.compile=false")
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    print(f"Times are modelled, from {asdict(H100)}")
    run_cases(arguments, partial(figures_of, arguments=arguments, backend=CountingBackend()), COLUMNS)


if __name__ == "__main__":
    main()
