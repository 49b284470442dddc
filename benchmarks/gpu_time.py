"""Time the single-GPU cases of `gpu_cost.py` on a real GPU with 80 GB.

    python benchmarks/gpu_time.py --json OUT [--data FOLDER]

padless's learner trains models with random weights, in bf16 and at the default token budget. Each time is a
median, and includes planning and the optimizer step. Cases with shared prefixes also run with
padding=packed, as a tuned trainer without prefix sharing would. The two layouts take turns on the same
weights, and the JSON has the packed time as `peer_milliseconds`. FOLDER is as in `gpu_cost.py`.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from statistics import median
from typing import Any

import torch
from gpu_cases import CASES, Case, Result, build_case_parser, run_cases
from harness import describe_hardware

from padless.launch.process import prepare_process
from padless.layout.inputs import Layout
from padless.learner import Learner
from padless.parallel.ranks import Ranks
from padless.run.memory import reset_memory
from padless.selftest.cost.learners import H100Run

SINGLE_GPU_CASES = [name for name, case in CASES.items() if case.ranks == 1 and case.kind == "update"]
COLUMNS = {
    "Time, ms": "milliseconds",
    "Kernel time, ms": "kernel_milliseconds",
    "Packed time, ms": "peer_milliseconds",
}


class TimedRun(H100Run):
    """An `H100Run` that remembers the learners it builds, so that their layout can be switched."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.learners: list[Learner] = []

    def policy(self) -> Learner:
        self.learners.append(super().policy())
        return self.learners[-1]

    def frozen(self, model_config: Any = None) -> Learner:
        self.learners.append(super().frozen(model_config))
        return self.learners[-1]

    def set_layout(self, layout: str) -> None:
        for learner in self.learners:
            learner.planner, learner.layout = self.planner.with_layout(layout), Layout(layout)


def profile_kernels(update: Callable[[], object]) -> tuple[float, str]:
    """Profile one update. Return its total kernel time in ms, and a table of its 40 slowest kernels."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        time_in_milliseconds(update)
    kernels = sorted(profiler.key_averages(), key=lambda kernel: -kernel.self_device_time_total)
    lines = [
        f"{kernel.self_device_time_total / 1e3:9.2f} ms {kernel.count:6} x {kernel.key[:150]}"
        for kernel in kernels[:40]
    ]
    return sum(kernel.self_device_time_total for kernel in kernels) / 1e3, "\n".join(lines)


def time_in_milliseconds(update: Callable[[], object]) -> float:
    started = time.perf_counter()
    update()
    torch.cuda.synchronize()
    return 1e3 * (time.perf_counter() - started)


def measure_case(case: Case, ranks: Ranks, arguments: argparse.Namespace) -> Result:
    """Return a case's measured times and peak memory."""
    reset_memory(ranks.device)
    batch = case.build_batch(arguments.data)
    run = TimedRun(case.cfg, case.model_config, ranks, backend=None if arguments.eager else "inductor")
    update = case.prepare_update(run, run.policy(), batch)
    times: dict[str, list[float]] = {"shared_prefix": []}
    if case.has_peer:
        times["packed"] = []
    for _ in range(1 + arguments.rounds):  # the first round compiles
        for layout, milliseconds in times.items():
            run.set_layout(layout)
            milliseconds.append(time_in_milliseconds(update))
    run.set_layout("shared_prefix")
    kernel_milliseconds, table = profile_kernels(update)
    if arguments.profile:
        print(table, flush=True)
    result: Result = {
        "milliseconds": median(times["shared_prefix"][1:]),
        "kernel_milliseconds": kernel_milliseconds,
        "rounds": times,
        "tokens": sum(len(sequence.tokens) for sequence in batch.sequences),
        "max_tokens": run.planner.max_tokens,
        "hardware": describe_hardware(),
        "peak_gib": torch.cuda.max_memory_allocated() / 2**30,
    }
    if case.has_peer:
        result["peer_milliseconds"] = median(times["packed"][1:])
    return result


def main() -> None:
    parser = build_case_parser(__doc__, SINGLE_GPU_CASES)
    parser.add_argument("--rounds", type=int, default=3, help="timed updates with each layout")
    parser.add_argument("--eager", action="store_true", help="run with train.compile=false")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("This benchmark needs a GPU. gpu_cost.py counts the same work without one.")
    prepare_process()
    run_cases(arguments, partial(measure_case, ranks=Ranks(), arguments=arguments), COLUMNS)


if __name__ == "__main__":
    main()
