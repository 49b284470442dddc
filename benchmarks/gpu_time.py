"""Time the single-GPU cases of `gpu_cost.py` on a real GPU with 80 GB.

    python benchmarks/gpu_time.py --json OUT [--data FOLDER]

padless's learner trains models with random weights, in bf16 and at the default token budget. Each time is a
median, and includes planning and the optimizer step. Cases with shared prefixes also run with
padding=packed, as a tuned trainer without prefix sharing would. The two layouts take turns on the same
weights, and the JSON has the packed time as `peer_milliseconds`. FOLDER is as in `gpu_cost.py`.

A `decode_` case times bursts of decode steps, and divides by their number. A `grpo_` case times generating
replies with scripted lengths, and adds the time of the update.
"""

import argparse
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from statistics import median
from typing import Any

import torch
from gpu_cases import (
    CASES,
    STOP_IDS,
    Case,
    Result,
    build_case_parser,
    decoding,
    run_cases,
    scripted_requests,
    select_decoder,
)
from harness import describe_hardware

from padless.batch import Batch
from padless.engines.interface import Engine
from padless.launch.process import prepare_process
from padless.layout.inputs import Layout
from padless.learner import Learner
from padless.parallel.device import peak_gpu_memory
from padless.parallel.ranks import Ranks
from padless.run.memory import reset_memory
from padless.selftest.cost.learners import H100_MEMORY, H100Run
from padless.selftest.models import build_engine, run_requests

SINGLE_GPU_CASES = [name for name, case in CASES.items() if case.ranks == 1]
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
    """Profile one call. Return its total kernel time in ms, and a table of its 40 slowest kernels."""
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


def build_timed_engine(run: TimedRun, policy: Learner) -> Engine:
    decoder = select_decoder(run.model_config, run.ranks, compiles=bool(run.backend))
    print(f"Decoding with: {', '.join((decoder.name, *decoder.kernels))}", flush=True)
    return build_engine(policy.weights, decoder, STOP_IDS)


def time_decode_step(run: TimedRun, batch: Batch, arguments: argparse.Namespace) -> Result:
    """Return the measured times of one decode step. A model too large to train on one GPU is frozen."""
    policy = run.policy() if run.memory_estimate.state_bytes < H100_MEMORY else run.frozen()
    with decoding(build_timed_engine(run, policy), batch) as run_burst:
        steps = len(run_burst())
        times = [time_in_milliseconds(run_burst) / steps for _ in range(arguments.rounds)]
        kernel_milliseconds, table = profile_kernels(run_burst)
    if arguments.profile:
        print(f"{steps} decode steps\n{table}", flush=True)
    return {
        "milliseconds": median(times),
        "kernel_milliseconds": kernel_milliseconds / steps,
        "rounds": times,
    }


def time_update(case: Case, run: TimedRun, batch: Batch, arguments: argparse.Namespace) -> Result:
    """Return the measured times of an update and, in a whole step, of the generation before it."""
    policy = run.policy()
    update = case.prepare_update(run, policy, batch)
    engine = build_timed_engine(run, policy) if case.kind == "step" else None
    times: dict[str, list[float]] = defaultdict(list)
    for _ in range(1 + arguments.rounds):  # the first round compiles
        if engine:
            times["generation"].append(
                time_in_milliseconds(partial(run_requests, engine, scripted_requests(batch)))
            )
        for layout in ("shared_prefix", "packed") if case.has_peer else ("shared_prefix",):
            run.set_layout(layout)
            times[layout].append(time_in_milliseconds(update))
    run.set_layout("shared_prefix")
    kernel_milliseconds, table = profile_kernels(update)
    if arguments.profile:
        print(table, flush=True)
    medians = {name: median(milliseconds[1:]) for name, milliseconds in times.items()}
    generation = medians.get("generation", 0)
    result: Result = {
        "milliseconds": generation + medians["shared_prefix"],
        "rounds": times,
        "tokens": sum(len(sequence.tokens) for sequence in batch.sequences),
        "max_tokens": run.planner.max_tokens,
    }
    if case.has_peer:
        result["peer_milliseconds"] = generation + medians["packed"]
    if not engine:
        return result | {"kernel_milliseconds": kernel_milliseconds}
    update_times = {"milliseconds": medians["shared_prefix"], "kernel_milliseconds": kernel_milliseconds}
    return result | {"generation": {"milliseconds": generation}, "update": update_times}


def measure_case(case: Case, ranks: Ranks, arguments: argparse.Namespace) -> Result:
    """Return a case's measured times and peak memory."""
    reset_memory(ranks.device)
    batch = case.build_batch(arguments.data)
    run = TimedRun(case.cfg, case.model_config, ranks, backend=None if arguments.eager else "inductor")
    measure = time_decode_step if case.kind == "decode" else partial(time_update, case)
    result = measure(run, batch, arguments)
    return result | {"hardware": describe_hardware(), "peak_gib": peak_gpu_memory(ranks.device) / 2**30}


def main() -> None:
    parser = build_case_parser(__doc__, SINGLE_GPU_CASES)
    parser.add_argument("--rounds", type=int, default=3, help="timed repetitions of each case")
    parser.add_argument("--eager", action="store_true", help="run with train.compile=false")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("This benchmark needs a GPU. gpu_cost.py counts the same work without one.")
    prepare_process()
    run_cases(arguments, partial(measure_case, ranks=Ranks(), arguments=arguments), COLUMNS)


if __name__ == "__main__":
    main()
