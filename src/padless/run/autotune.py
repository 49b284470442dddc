"""Finds a microbatch size that fits on the GPU, by running the largest possible ones before step 1."""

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
from padless.layout.plan import Planner
from padless.layout.schedule import Pass
from padless.learner import Learner
from padless.model.memory_estimate import TOKEN_BUDGET_STEP
from padless.run.job import Job
from padless.run.memory import GpuMemory

HEADROOM = 0.04  # the share of GPU memory that a default budget leaves free, for fragmentation
SHRINK_FACTOR = 0.75


def autotune_microbatches(job: Job, trained: list[Learner], gpu: GpuMemory) -> Planner:
    """Return a planner whose microbatches fit on every rank's GPU.

    The default token budget is lowered until it fits. Raise if a size that the user set does not fit.
    """
    microbatch, ranks, wanted = job.cfg.microbatch, trained[0].weights.ranks, trained[0].planner
    user_key = None
    if microbatch.size:
        user_key = "size"
    elif microbatch.max_tokens:
        user_key = "max_tokens"
    ranks.sum(torch.zeros(1, device=ranks.device))  # NCCL allocates its buffers on first use
    headroom = 0 if user_key else int(HEADROOM * gpu.total)
    shrink_to_fit = partial(_shrink_to_fit, job, trained, gpu, headroom)

    planner = shrink_to_fit(wanted)
    if wanted.splits_sequences and (not planner or (user_key and planner != wanted)):
        # Try without splitting sequences across microbatches. Under gradient checkpointing, a split
        # sequence's cached keys, values and their gradients can take more memory than splitting saves.
        unsplit = replace(wanted, across_passes=False)
        unsplit_fitting = shrink_to_fit(unsplit)
        if unsplit_fitting == unsplit or not planner:
            wanted, planner = unsplit, unsplit_fitting
    if not planner:
        raise UserError(_explain_too_long(job, gpu, wanted))
    if user_key and planner != wanted:
        raise UserError(
            f"microbatch.{user_key}={getattr(microbatch, user_key)} does not fit in the GPU's memory beside "
            f"{gpu.estimate}. Set it to {getattr(planner, user_key)}, which fits."
        )
    return planner


def _shrink_to_fit(
    job: Job, trained: list[Learner], gpu: GpuMemory, headroom: int, planner: Planner
) -> Planner | None:
    """Return `planner` with its microbatch size lowered until the worst case fits in every rank's memory.

    Return None if even the smallest size does not fit.
    """
    train, ranks, longest = job.cfg.train, trained[0].weights.ranks, job.longest_train_sequence
    unit_size = 2 if job.spec.paired else 1  # sequences that must share a microbatch
    num_units = math.ceil(train.batch_size / train.minibatches) * job.group_size
    max_rows = unit_size * min(num_units, num_units // ranks.size + 2)  # a rank's share, with some slack
    max_rows *= job.max_turns or 1  # an episode may have a sequence for each turn
    while True:
        batches = list(fullest_microbatches(planner, longest, max_rows, unit_size))
        passes = [Pass(Microbatch.from_batch(batch, planner.layout), backward=True) for batch in batches]
        smaller = _next_smaller(planner, batches[0], unit_size * longest)
        reserved_bytes = headroom if smaller else 0
        if planner.splits_sequences and (budget := planner.max_tokens):
            # The dummy batch splits only one sequence. Real steps may cache more prefixes at once, so reserve
            # memory for those.
            passes += _split_longest_sequence(replace(planner, ranks=1), budget, longest, max_rows)
            reserved_bytes += gpu.estimate.prefix_cache_bytes(budget, exclude_tokens=longest)
        fits_here = all(_fits(learner, passes, gpu, reserved_bytes) for learner in trained)
        if all(ranks.gather(fits_here)):
            return planner
        if not smaller:
            return None
        planner = smaller


def fullest_microbatches(planner: Planner, longest: int, max_rows: int, unit_size: int) -> Iterator[Batch]:
    """Yield the dummy microbatches that need the most memory among those that the planner could make.

    The first has the most tokens. A second one, for some padding layouts, is the worst case for attention.
    """
    budget = planner.max_tokens or (planner.size or 1) * unit_size * longest
    if planner.splits_sequences:
        max_rows *= math.ceil(longest / budget)
        longest, unit_size = min(longest, budget), 1
    num_tokens = min(max(budget, unit_size * longest), max_rows * longest)
    num_rows = math.ceil(num_tokens / longest)
    fullest = _random_batch(num_rows, math.ceil(num_tokens / num_rows), prefix_length=0)
    yield fullest

    if planner.layout in DENSE_LAYOUTS and fullest.longest > 2:
        # Also try it with one pad token, which makes transformers build a mask and use another kernel.
        first, *others = fullest.sequences
        yield replace(fullest, sequences=(replace(first, tokens=first.tokens[:-1]), *others))
    if planner.layout == "shared_prefix" and planner.max_tokens and budget > longest:
        # Also try many sequences on one long prefix, since attention copies its keys for each of them.
        num_sharing = min(max_rows, MAX_KEY_COPIES * budget // longest, budget - longest + 1)
        if num_sharing > num_rows:
            yield _random_batch(num_sharing, longest, longest - (budget - longest) // (num_sharing - 1))


def _split_longest_sequence(planner: Planner, budget: int, longest: int, max_rows: int) -> list[Pass]:
    """Return dummy forward passes that measure the memory of splitting a sequence across microbatches.

    The passes compute the longest possible prefix piece by piece, and then a full microbatch that attends to
    it.
    """
    if longest <= budget:
        return []
    num_sharing = min(max_rows, MAX_KEY_COPIES, budget) if planner.layout == "shared_prefix" else 1
    return planner.plan(_random_batch(num_sharing, longest, longest - budget // num_sharing)).passes[0]


def _random_batch(num_rows: int, length: int, prefix_length: int) -> Batch:
    tokens = np.random.default_rng(0).integers(0, 100, (num_rows, length))
    tokens[:, :prefix_length] = 0
    return Batch.of([Sequence(row, prompt_length=1)] for row in tokens)


def _next_smaller(planner: Planner, fullest: Batch, unit_tokens: int) -> Planner | None:
    """Return the planner with the next smaller microbatch size, or None if there is no smaller one.

    `unit_tokens` is the token count of the longest sequence or preference pair.
    """
    min_tokens = min(unit_tokens, TOKEN_BUDGET_STEP) if planner.splits_sequences else unit_tokens
    num_tokens = len(fullest) * fullest.longest
    if num_tokens <= min_tokens:
        return None
    if planner.size:
        return replace(planner, size=max(1, int(SHRINK_FACTOR * min(planner.size, num_tokens // min_tokens))))
    return replace(planner, max_tokens=max(min_tokens, int(SHRINK_FACTOR * num_tokens) // 64 * 64))


def _fits(learner: Learner, passes: list[Pass], gpu: GpuMemory, reserved_bytes: int) -> bool:
    """Return whether the dummy microbatches in `passes` run forward and backward within the GPU's memory.

    No collective runs in here, so a rank that runs out of memory leaves no other rank waiting.
    """
    weights, device = learner.weights, learner.weights.ranks.device
    reserved_bytes += gpu.estimate.update_bytes if weights.sharded else gpu.estimate.teacher_bytes
    reserved_bytes += gpu.estimate.feature_bytes
    try:
        with weights.for_memory_trial(reserved_bytes) as model:
            # Run an empty microbatch first, so that the others are measured with the gradients allocated.
            empty = Pass(replace(passes[0].microbatch, slices=[], loss_seqs={}), backward=True)
            for _, outputs in run_passes(model, learner.layout, [empty, *passes], device):
                outputs.sum().backward()
                del outputs
        return True
    except torch.OutOfMemoryError:
        pass
    gc.collect()  # outside the handler, whose traceback keeps the activations alive
    torch.cuda.empty_cache()
    return False


def _explain_too_long(job: Job, gpu: GpuMemory, planner: Planner) -> str:
    estimate, unit = gpu.estimate, "pair" if job.spec.paired else "sequence"
    keys = "data.max_length or rollout.max_new_tokens" if job.spec.has_rollouts else "data.max_length"
    message = (
        f"One {unit} of {job.longest_train_sequence:,} tokens does not fit in the GPU's memory beside "
        f"{estimate}."
    )
    if job.cfg.train.gradient_checkpointing:
        message += f" Lower {keys}."
    else:
        message += f" Set train.gradient_checkpointing=true, or lower {keys}."
    if planner.size and planner.across_passes:
        message += " Under microbatch=tokens it would run in pieces."
    if estimate.state_bytes > gpu.free / 2 and (ways := estimate.ways_to_fit(estimate.state_bytes)):
        message += f" To make room, you can {', or '.join(ways)}."
    return message
