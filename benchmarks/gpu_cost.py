"""Count the GPU work of full-size updates and generation without a GPU, and estimate the time on an H100.

    python benchmarks/gpu_cost.py --json OUT [--data FOLDER]

padless's learner runs one update, including the optimizer step, on torch's meta device, in bf16 and at the
default token budget. Compiled regions are counted from the kernels that Inductor schedules for an H100. The
counts are exact for that trace. The times are modelled, from the constants that are printed first.

The `decode_` cases count one decode step of the local engine. The `grpo_` cases count a whole step: the
engine generates replies of scripted lengths, a reference model scores them, and the learner updates. Their
`host_milliseconds` is this machine's CPU time between bursts of decode steps, which comes on top of
`milliseconds`.

Cases with shared prefixes also run with padding=packed, as a tuned trainer without prefix sharing would. The
JSON has that time as `peer_milliseconds`.

FOLDER holds `gsm8k_train.jsonl` and `hh_harmless_test.jsonl.gz`, which SmolLM2's tokenizer encodes. Without
--data, random tokens of similar lengths stand in.
"""

import argparse
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import transformers
from generation_cost import count_decode_step, count_rollout
from gpu_cases import CASES, Case, Result, build_case_parser, run_cases

from padless.batch import Batch
from padless.selftest.cost.counter import WorkCounter
from padless.selftest.cost.distributed import meta_ranks
from padless.selftest.cost.inductor import CountingBackend
from padless.selftest.cost.learners import H100Run
from padless.selftest.cost.timing import H100, Cost, slowest_rank_seconds

COLUMNS = {
    "Kernel launches": "launches",
    "GB moved": "gigabytes",
    "TFLOP": "teraflops",
    "Modelled ms": "milliseconds",
    "Host ms": "host_milliseconds",
    "Modelled ms, eager": "eager_milliseconds",
    "Modelled ms, packed": "peer_milliseconds",
}


class UpdateTrace:
    """The GPU kernels and collectives of one case's update, recorded on each of its ranks."""

    def __init__(self, case: Case, batch: Batch, layout: str, backend: CountingBackend | None) -> None:
        self.counters = []
        for rank in range(case.ranks):
            with meta_ranks(rank, case.ranks) as ranks:
                run = H100Run(case.cfg, case.model_config, ranks, layout, backend)
                policy = run.policy()
                update = case.prepare_update(run, policy, batch)
                with WorkCounter() as counter:
                    # Ranks wait for each other in every pass, so each pass is timed as a separate lap.
                    policy.weights.module.register_forward_pre_hook(lambda *_, lap=counter.lap: lap())
                    update()
            self.counters.append(counter)
        self.max_tokens = run.planner.max_tokens
        self.num_passes = len(run.planner.plan(batch).passes[0])

    @property
    def busiest_rank_cost(self) -> Cost:
        return max((counter.cost() for counter in self.counters), key=lambda cost: cost.seconds)

    def milliseconds(self, **hardware: Any) -> float:
        """Return the update's modelled time on H100s. `hardware` overrides fields of `H100`."""
        return 1e3 * slowest_rank_seconds(
            counter.laps(replace(H100, **hardware)) for counter in self.counters
        )


def count_update(case: Case, batch: Batch, backend: CountingBackend | None, profile: bool) -> Result:
    """Return an update's counts and modelled times. With several ranks, the counts are the busiest rank's."""
    trace = UpdateTrace(case, batch, "shared_prefix", backend)
    cost = trace.busiest_rank_cost
    if profile:
        print(cost.table(), flush=True)
    result: Result = {
        "launches": cost.compute.launches,
        "gigabytes": cost.compute.bytes / 1e9,
        "teraflops": cost.compute.flops / 1e12,
        "milliseconds": trace.milliseconds(),
        "flash_attention_3_milliseconds": trace.milliseconds(flash_attention=3),
        "milliseconds_by_kind": {kind: 1e3 * total.seconds for kind, total in cost.by_kind.items()},
        "collectives": {
            name: {"count": total.launches, "gigabytes": total.bytes / 1e9}
            for name, total in cost.collectives.items()
        },
        "tokens": sum(len(sequence.tokens) for sequence in batch.sequences),
        "max_tokens": trace.max_tokens,
        "passes": trace.num_passes,
    }
    if case.ranks > 1:
        result["waiting_milliseconds"] = result["milliseconds"] - 1e3 * cost.compute.seconds
        result["pcie_milliseconds"] = trace.milliseconds(link="pcie")
    return result


def count_step(case: Case, batch: Batch, backend: CountingBackend | None, profile: bool) -> Result:
    """Return the counts and modelled times of a whole RL step, and those of its two phases."""
    generation, update = (count(case, batch, backend, profile) for count in (count_rollout, count_update))
    totals = {
        key: generation[key] + update[key] for key in ("launches", "gigabytes", "teraflops", "milliseconds")
    }
    return totals | {
        "host_milliseconds": generation["host_milliseconds"],
        "generation": generation,
        "update": update,
    }


def measure_case(case: Case, arguments: argparse.Namespace, backend: CountingBackend) -> Result:
    batch = case.build_batch(arguments.data)
    count = {"update": count_update, "decode": count_decode_step, "step": count_step}[case.kind]
    result = count(case, batch, backend, arguments.profile)
    if case.has_peer:  # it generates with the same engine
        generation = result["generation"]["milliseconds"] if case.kind == "step" else 0
        result["peer_milliseconds"] = generation + UpdateTrace(case, batch, "packed", backend).milliseconds()
    if arguments.eager:
        result["eager"] = count(case, batch, None, False)
        result["eager_milliseconds"] = result["eager"]["milliseconds"]
    return result


def main() -> None:
    parser = build_case_parser(__doc__, list(CASES))
    parser.add_argument("--eager", action="store_true", help="also count each case with train.compile=false")
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    print(f"Times are modelled from these constants: {asdict(H100)}")
    run_cases(arguments, partial(measure_case, arguments=arguments, backend=CountingBackend()), COLUMNS)


if __name__ == "__main__":
    main()
