"""Before step 1 on a GPU, the fullest microbatches that the plan could make are tried for size."""

import gc
import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch

from padless.batch import Batch, Sequence
from padless.errors import UserError
from padless.job import Job
from padless.layout.plan import DENSE_LAYOUTS, MOST_SHARING, Planner
from padless.learner import Learner
from padless.startup.gpu import Gpu

HEADROOM = 0.04  # of the GPU's memory, left free by a default budget: real microbatches leave gaps
SHRINK = 0.75


def fitting_planner(job: Job, trained: list[Learner], gpu: Gpu) -> Planner:
    """Shrinks the default token budget, on all ranks together, until it fits. A user's own is kept."""
    cfg, ranks, planner = job.cfg, trained[0].weights.ranks, trained[0].planner
    longest, unit = int(job.data.train.lengths.max()) + job.needs.new_tokens, 2 if job.needs.paired else 1
    units = math.ceil(cfg.train.batch_size / cfg.train.minibatches) * job.needs.group_size
    rows = unit * min(units, units // ranks.size + 2)  # a rank's share of an update, with slack
    if cfg.env.active:  # an episode may fill its room, and have a sequence for each turn
        longest, rows = job.max_length, rows * cfg.env.max_turns
    given = "size" if cfg.microbatch.size else "max_tokens" if cfg.microbatch.max_tokens else None

    ranks.sum(torch.zeros(1, device=ranks.device))  # NCCL takes its buffers on first use
    while True:
        batches = list(fullest_microbatches(planner, longest, rows, unit))
        smaller = _smaller(planner, batches[0], unit * longest)
        headroom = int(HEADROOM * gpu.total) if smaller and not given else 0
        if all(ranks.gather(all(_fits(learner, batches, gpu, headroom) for learner in trained))):
            break
        if not smaller:
            raise UserError(
                _too_long(job, gpu, f"{'pair' if unit == 2 else 'sequence'} of {longest:,} tokens")
            )
        planner = smaller
    if given and planner != trained[0].planner:
        raise UserError(
            f"microbatch.{given}={getattr(cfg.microbatch, given)} does not fit in the GPU's memory beside "
            f"{gpu.footprint}. Set it to {getattr(planner, given)}, which does."
        )
    return planner


def fullest_microbatches(planner: Planner, longest: int, most_rows: int, unit: int) -> Iterator[Batch]:
    """The one with most positions, and then the one that asks most of the layout's attention."""
    budget = planner.max_tokens or (planner.size or 1) * unit * longest
    positions = min(max(budget, unit * longest), most_rows * longest)
    rows = math.ceil(positions / longest)
    full = _batch(rows, math.ceil(positions / rows), shared=0)
    yield full
    if planner.layout in DENSE_LAYOUTS and full.longest > 2:  # one pad brings in a mask, and another kernel
        first, *others = full.sequences
        yield replace(full, sequences=(replace(first, tokens=first.tokens[:-1]), *others))
    if planner.layout == "shared_prefix" and planner.max_tokens and budget > longest:
        # Attention copies a shared start for each of its readers.
        readers = min(most_rows, MOST_SHARING * budget // longest, budget - longest + 1)
        if readers > rows:
            yield _batch(readers, longest, shared=longest - (budget - longest) // (readers - 1))


def _batch(rows: int, length: int, shared: int) -> Batch:
    tokens = np.random.default_rng(0).integers(0, 100, (rows, length), dtype=np.int32)
    tokens[:, :shared] = 0
    return Batch.of([Sequence(row, prompt_length=1)] for row in tokens)


def _smaller(planner: Planner, full: Batch, least: int) -> Planner | None:
    """None if the microbatch is one sequence or pair already."""
    if (positions := len(full) * full.longest) <= least:
        return None
    if planner.size:
        return replace(planner, size=max(1, int(SHRINK * min(planner.size, positions // least))))
    return replace(planner, max_tokens=max(least, int(SHRINK * positions) // 64 * 64))


def _fits(learner: Learner, batches: list[Batch], gpu: Gpu, headroom: int) -> bool:
    """No collective runs in here, so a rank that runs out of memory leaves no other waiting."""
    weights, device = learner.weights, learner.weights.ranks.device
    try:
        with weights.for_trial(headroom + (gpu.footprint.in_an_update if weights.sharded else 0)) as model:
            # The dummy goes first, so that the others run with the gradients in memory.
            for inputs in (learner.layout.dummy(), *map(learner.layout, batches)):
                model(inputs.to(device)).sum().backward()
        return True
    except torch.OutOfMemoryError:
        pass
    gc.collect()  # outside the handler, whose traceback holds the activations
    torch.cuda.empty_cache()
    return False


def _too_long(job: Job, gpu: Gpu, what: str) -> str:
    footprint = gpu.footprint
    start = (
        "Lower" if job.cfg.train.gradient_checkpointing else "Set train.gradient_checkpointing=true, or lower"
    )
    lengths = "data.max_length or rollout.max_new_tokens" if job.needs.rollouts else "data.max_length"
    message = f"One {what} does not fit in the GPU's memory beside {footprint}. {start} {lengths}."
    ways = footprint.ways_to_fit(footprint.state) if footprint.state > gpu.free / 2 else []
    return f"{message} To make room, you can {', or '.join(ways)}." if ways else message
