"""Counts the generation of `gpu_cost.py`'s cases, by running the local engine on the meta device."""

import sys
from pathlib import Path
from typing import Any

import numpy as np
from gpu_cases import STOP_IDS, Case, Result, decoding, scripted_requests, select_decoder

from padless.batch import Batch
from padless.engines.local.select_decoder import GRAPHS, DecoderChoice
from padless.model.limits import attention_windows
from padless.model.memory_estimate import GIB, attention_width
from padless.parallel.ranks import Ranks
from padless.selftest.cost.distributed import meta_ranks
from padless.selftest.cost.generation import H100_WITH_HOST, GenerationCounter
from padless.selftest.cost.inductor import CountingBackend
from padless.selftest.cost.learners import H100_MEMORY, H100Run
from padless.selftest.cost.timing import Cost
from padless.selftest.models import build_engine, run_requests

sys.path.append(str(Path(__file__).resolve().parents[1]))
from tests.pretend_gpu import pretend_gpu


def select_decoder_on_h100(config: Any, backend: CountingBackend | None) -> DecoderChoice:
    with pretend_gpu():
        return select_decoder(config, Ranks(), compiles=bool(backend))


def counted(decoder: DecoderChoice, counter: GenerationCounter) -> DecoderChoice:
    """Return `decoder` with its CUDA graphs, if the checks allowed any, captured by `counter`."""
    return decoder.using("", capture=counter.capture) if GRAPHS in decoder.kernels else decoder


def summarise(cost: Cost, steps: int = 1) -> Result:
    """Return the totals of `cost` and of each of its parts, divided by `steps`."""

    def figures(total: Any, seconds: float) -> Result:
        return {
            "launches": round(total.launches / steps),
            "gigabytes": total.bytes / steps / 1e9,
            "teraflops": total.flops / steps / 1e12,
            "milliseconds": 1e3 * seconds / steps,
        }

    return figures(cost.compute, cost.seconds) | {
        "parts": {part: figures(total, total.seconds) for part, total in cost.parts.items()},
        "waiting_for_launches_milliseconds": 1e3 * cost.idle_seconds / steps,
    }


def cache_bytes_to_read(config: Any, lengths: Any) -> int:
    """Return the bytes of bf16 keys and values that tokens attend to, given their sequences' `lengths`."""
    keys = sum(int(np.minimum(lengths, window or lengths).sum()) for window in attention_windows(config))
    return keys * 2 * 2 * attention_width(config, "num_key_value_heads")


def count_decode_step(case: Case, batch: Batch, backend: CountingBackend | None, profile: bool) -> Result:
    """Return the mean cost of a decode step, over one burst that neither prefills nor captures a graph."""
    decoder, counter = select_decoder_on_h100(case.model_config, backend), GenerationCounter()
    counter.skips_prefill = True
    with meta_ranks() as ranks:
        weights = H100Run(case.cfg, case.model_config, ranks, backend=backend).policy().weights
        engine = build_engine(weights, counted(decoder, counter), STOP_IDS, cache_gib=H100_MEMORY / GIB)
        with counter.watching(used_bytes=0), decoding(engine, batch) as run_burst:
            captures = None
            while captures != counter.captures:
                captures = counter.captures
                counter.lap()
                positions = run_burst()
    cost = counter.laps(H100_WITH_HOST)[-1]
    if profile:
        print(f"{len(positions)} decode steps\n{cost.table()}", flush=True)
    result = summarise(cost, len(positions))
    lengths = np.add.outer([len(row.tokens) for row in batch.sequences], positions)
    needed = cache_bytes_to_read(case.model_config, lengths) / len(positions) / 1e9
    attention, sampling = result["parts"]["attention"], result["parts"]["sampling"]
    assert attention["gigabytes"] >= needed, "attention's lengths were not tracked"
    return result | {
        "milliseconds_without_attention": result["milliseconds"] - attention["milliseconds"],
        "sampling_gigabytes": sampling["gigabytes"],
        "cache_gigabytes": needed,
        "attention_over_cache": attention["gigabytes"] / needed,
        "graph": counter.replays > 0,
        "rows": len(batch),
        "kernels": decoder.kernels,
    }


def count_rollout(case: Case, batch: Batch, backend: CountingBackend | None, profile: bool) -> Result:
    """Return the cost of generating `batch` on the slowest rank, for which the others wait."""
    decoder = select_decoder_on_h100(case.model_config, backend)
    counters = [count_rank(case, batch, rank, decoder, backend) for rank in range(case.ranks)]
    costs = [counter.cost(H100_WITH_HOST) for counter in counters]
    cost, counter = max(zip(costs, counters), key=lambda pair: pair[0].seconds)
    if profile:
        print(cost.table(), flush=True)
    return summarise(cost) | {
        "host_milliseconds": 1e3 * counter.host_seconds,
        "unsharding_milliseconds": 1e3 * cost.exposed_seconds,
        "decode_steps": counter.steps,
        "graph_replays": counter.replays,
        "graph_captures": counter.captures,
        "preemptions": counter.preemptions,
    }


def count_rank(
    case: Case, batch: Batch, rank: int, decoder: DecoderChoice, backend: CountingBackend | None
) -> GenerationCounter:
    counter = GenerationCounter()
    with meta_ranks(rank, case.ranks) as ranks:
        run = H100Run(case.cfg, case.model_config, ranks, backend=backend)
        engine = build_engine(run.policy().weights, counted(decoder, counter), STOP_IDS)
        with counter.watching(run.bytes_while_generating):
            run_requests(engine, scripted_requests(batch, rank, case.ranks))
    return counter
