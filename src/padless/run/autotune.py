"""Before step 1 on a GPU, the fullest microbatches that the plan could make are tried for size."""

import gc
import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from padless.batch import Batch, Sequence
from padless.errors import UserError
from padless.kernels.pass_runner import run_passes
from padless.kernels.segment_attention import MAX_KEY_COPIES
from padless.layout.microbatch import DENSE_LAYOUTS, Microbatch
from padless.layout.passes import Pass
from padless.layout.plan import Planner
from padless.learner import Learner
from padless.model.memory_estimate import TOKEN_BUDGET_STEP
from padless.run.job import Job
from padless.run.memory import GpuMemory

HEADROOM = 0.04  # of the GPU's memory, left free by a default budget: real microbatches leave gaps
SHRINK = 0.75


def autotune_microbatches(job: Job, trained: list[Learner], gpu: GpuMemory) -> Planner:
    """Shrinks the default token budget, on all ranks together, until it fits. A user's own is kept."""
    microbatch, ranks, wanted = job.cfg.microbatch, trained[0].weights.ranks, trained[0].planner
    given = "size" if microbatch.size else "max_tokens" if microbatch.max_tokens else None
    ranks.sum(torch.zeros(1, device=ranks.device))  # NCCL takes its buffers on first use
    largest_fitting = partial(_largest_fitting, job, trained, gpu, 0 if given else int(HEADROOM * gpu.total))

    planner = largest_fitting(wanted)
    if wanted.splits_sequences and (not planner or (given and planner != wanted)):
        # Under gradient checkpointing, kept keys and their gradients can outweigh the activations saved.
        uncut = replace(wanted, across_passes=False)
        if (other := largest_fitting(uncut)) == uncut or not planner:
            wanted, planner = uncut, other
    if not planner:
        raise UserError(_too_long(job, gpu, wanted))
    if given and planner != wanted:
        raise UserError(
            f"microbatch.{given}={getattr(microbatch, given)} does not fit in the GPU's memory beside "
            f"{gpu.footprint}. Set it to {getattr(planner, given)}, which does."
        )
    return planner


def _largest_fitting(
    job: Job, trained: list[Learner], gpu: GpuMemory, headroom: int, planner: Planner
) -> Planner | None:
    cfg, ranks = job.cfg, trained[0].weights.ranks
    longest, unit = job.longest, 2 if job.needs.paired else 1
    units = math.ceil(cfg.train.batch_size / cfg.train.minibatches) * job.needs.group_size
    rows = unit * min(units, units // ranks.size + 2)  # a rank's share of an update, with slack
    rows *= job.max_turns or 1  # an episode may have a sequence for each turn
    while True:
        batches = list(fullest_microbatches(planner, longest, rows, unit))
        passes = [Pass(Microbatch.from_batch(batch, planner.layout), backward=True) for batch in batches]
        smaller = _smaller(planner, batches[0], unit * longest)
        ballast = headroom if smaller else 0
        if planner.splits_sequences and (budget := planner.max_tokens):
            # The trial cuts one sequence, and ballast stands in for all else that may be kept beside it.
            passes += _longest_cut(replace(planner, ranks=1), budget, longest, rows)
            ballast += gpu.footprint.prefix_cache_bytes(budget, exclude_tokens=longest)
        if all(ranks.gather(all(_fits(learner, passes, gpu, ballast) for learner in trained))):
            return planner
        if not smaller:
            return None
        planner = smaller


def fullest_microbatches(planner: Planner, longest: int, most_rows: int, unit: int) -> Iterator[Batch]:
    """The one with most positions, and then the one that asks most of the layout's attention."""
    budget = planner.max_tokens or (planner.size or 1) * unit * longest
    if planner.splits_sequences:
        most_rows, longest, unit = most_rows * math.ceil(longest / budget), min(longest, budget), 1
    positions = min(max(budget, unit * longest), most_rows * longest)
    rows = math.ceil(positions / longest)
    full = _batch(rows, math.ceil(positions / rows), shared=0)
    yield full
    if planner.layout in DENSE_LAYOUTS and full.longest > 2:  # one pad brings in a mask, and another kernel
        first, *others = full.sequences
        yield replace(full, sequences=(replace(first, tokens=first.tokens[:-1]), *others))
    if planner.layout == "shared_prefix" and planner.max_tokens and budget > longest:
        # Attention copies a shared start for each of its readers.
        readers = min(most_rows, MAX_KEY_COPIES * budget // longest, budget - longest + 1)
        if readers > rows:
            yield _batch(readers, longest, shared=longest - (budget - longest) // (readers - 1))


def _longest_cut(planner: Planner, budget: int, longest: int, most_rows: int) -> list[Pass]:
    """The longest sequence in pieces, with a full microbatch of readers at its end."""
    if longest <= budget:
        return []
    readers = min(most_rows, MAX_KEY_COPIES, budget) if planner.layout == "shared_prefix" else 1
    return planner.plan(_batch(readers, longest, longest - budget // readers)).passes[0]


def _batch(rows: int, length: int, shared: int) -> Batch:
    tokens = np.random.default_rng(0).integers(0, 100, (rows, length), dtype=np.int32)
    tokens[:, :shared] = 0
    return Batch.of([Sequence(row, prompt_length=1)] for row in tokens)


def _smaller(planner: Planner, full: Batch, least: int) -> Planner | None:
    """None if the microbatch is as small as it can be. `least` is the longest sequence or pair."""
    least = min(least, TOKEN_BUDGET_STEP) if planner.splits_sequences else least
    if (positions := len(full) * full.longest) <= least:
        return None
    if planner.size:
        return replace(planner, size=max(1, int(SHRINK * min(planner.size, positions // least))))
    return replace(planner, max_tokens=max(least, int(SHRINK * positions) // 64 * 64))


def _fits(learner: Learner, passes: list[Pass], gpu: GpuMemory, ballast: int) -> bool:
    """No collective runs in here, so a rank that runs out of memory leaves no other waiting."""
    weights, device = learner.weights, learner.weights.ranks.device
    ballast += gpu.footprint.update_bytes if weights.sharded else gpu.footprint.teacher_bytes
    try:
        with weights.for_memory_trial(ballast) as model:
            # The dummy goes first, so that the others run with the gradients in memory.
            dummy = Pass(replace(passes[0].microbatch, slices=[], loss_seqs={}), backward=True)
            for _, outputs in run_passes(model, learner.layout, [dummy, *passes], device):
                outputs.sum().backward()
                del outputs
        return True
    except torch.OutOfMemoryError:
        pass
    gc.collect()  # outside the handler, whose traceback holds the activations
    torch.cuda.empty_cache()
    return False


def _too_long(job: Job, gpu: GpuMemory, planner: Planner) -> str:
    footprint, what = gpu.footprint, f"{'pair' if job.needs.paired else 'sequence'} of {job.longest:,} tokens"
    start = (
        "Lower" if job.cfg.train.gradient_checkpointing else "Set train.gradient_checkpointing=true, or lower"
    )
    lengths = "data.max_length or rollout.max_new_tokens" if job.needs.rollouts else "data.max_length"
    message = f"One {what} does not fit in the GPU's memory beside {footprint}. {start} {lengths}."
    if planner.size and planner.across_passes:
        message += " Under microbatch=tokens it would run in pieces."
    ways = footprint.ways_to_fit(footprint.state_bytes) if footprint.state_bytes > gpu.free / 2 else []
    return f"{message} To make room, you can {', or '.join(ways)}." if ways else message
