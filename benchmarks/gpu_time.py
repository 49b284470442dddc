"""Time on one 80 GB GPU the updates whose work `gpu_cost.py` counts.

    python benchmarks/gpu_time.py --json OUT [--data FOLDER]

padless's own learner runs models with random weights, in bf16, at the default token budget, with the plan and
the optimizer's step. The peer is the same compiled code with padding=packed, which is what a tuned trainer
without sharing runs. The variants of a case take turns on the same weights, and each time is a median.
FOLDER is as in `gpu_cost.py`.
"""

import argparse
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from statistics import median
from typing import Any

import torch
from gpu_cases import CASES, Case
from gpu_command import case_parser, run_cases
from harness import describe_hardware

from padless.launch.process import prepare_process
from padless.layout.inputs import Layout
from padless.learner import Learner
from padless.parallel.ranks import Ranks
from padless.run.memory import reset_memory
from padless.selftest.cost.learners import H100Run

ON_ONE_GPU = [name for name, case in CASES.items() if case.ranks == 1]
COLUMNS = {"ms": "milliseconds", "Kernels, ms": "kernel_milliseconds", "Peer, ms": "peer_milliseconds"}


class TimedRun(H100Run):
    """Keeps its learners, so that they can change their layout between rounds."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.learners: list[Learner] = []

    def policy(self) -> Learner:
        self.learners.append(super().policy())
        return self.learners[-1]

    def frozen(self, model_config: Any = None) -> Learner:
        self.learners.append(super().frozen(model_config))
        return self.learners[-1]

    def use(self, layout: str) -> None:
        for learner in self.learners:
            learner.planner, learner.layout = self.planner.with_layout(layout), Layout(layout)


@dataclass
class Profile:
    kernel_milliseconds: float
    table: str

    @classmethod
    def of(cls, work: Callable[[], object]) -> "Profile":
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
            milliseconds_of(work)
        kernels = sorted(profiler.key_averages(), key=lambda each: -each.self_device_time_total)
        lines = [
            f"{k.self_device_time_total / 1e3:9.2f} ms {k.count:6} x {k.key[:150]}" for k in kernels[:40]
        ]
        return cls(sum(each.self_device_time_total for each in kernels) / 1e3, "\n".join(lines))


def milliseconds_of(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    torch.cuda.synchronize()
    return 1e3 * (time.perf_counter() - started)


def figures_of(case: Case, ranks: Ranks, arguments: argparse.Namespace) -> dict[str, Any]:
    reset_memory(ranks.device)
    batch = case.batch(arguments.data)
    run = TimedRun(case.cfg, case.model, ranks, backend=None if arguments.eager else "inductor")
    work = case.work(run, run.policy(), batch)
    times: dict[str, list[float]] = {"shared_prefix": []} | ({"packed": []} if case.has_peer else {})
    for _ in range(1 + arguments.rounds):  # the first round compiles
        for layout, milliseconds in times.items():
            run.use(layout)
            milliseconds.append(milliseconds_of(work))
    run.use("shared_prefix")
    profile = Profile.of(work)
    if arguments.profile:
        print(profile.table, flush=True)
    figures = {
        "milliseconds": median(times["shared_prefix"][1:]),
        "kernel_milliseconds": profile.kernel_milliseconds,
        "rounds": times,
        "tokens": sum(len(sequence.tokens) for sequence in batch.sequences),
        "max_tokens": run.planner.max_tokens,
        "hardware": describe_hardware(),
        "peak_gib": torch.cuda.max_memory_allocated() / 2**30,
    }
    if case.has_peer:
        figures["peer_milliseconds"] = median(times["packed"][1:])
    return figures


def main() -> None:
    parser = case_parser(__doc__, ON_ONE_GPU)
    parser.add_argument("--rounds", type=int, default=3, help="timed updates of each variant")
    parser.add_argument("--eager", action="store_true", help="time train.compile=false instead")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("This needs a GPU. gpu_cost.py counts the same work without one.")
    prepare_process()
    run_cases(arguments, partial(figures_of, ranks=Ranks(), arguments=arguments), COLUMNS)


if __name__ == "__main__":
    main()
