"""The order in which a rank runs its microbatches, forward and backward."""

from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

from padless.layout.microbatch import FORWARD_COST, Microbatch, PlanLimits


class Pass(NamedTuple):
    """One call of the model on a microbatch: forward, and then backward too if `backward` is set."""

    microbatch: Microbatch
    backward: bool
    frees: tuple[Microbatch, ...] = ()  # the prefix microbatches whose cache can be dropped afterwards

    def cost(self, limits: PlanLimits) -> float:
        """Estimate this model call's compute cost, where one token's forward and backward is about 1."""
        return limits.cost(self.microbatch.spans) * (1 if self.backward else FORWARD_COST)


def schedule_scoring(microbatches: list[Microbatch], prefixes: list[Microbatch]) -> list[Pass]:
    """Return a forward-only pass for each microbatch, after the passes for the prefixes that it attends to.

    `prefixes` are the microbatches that compute prefixes and cache their keys and values for later
    microbatches. Each prefix runs once, just before the first microbatch that needs it. A prefix that
    continues other prefixes must be listed after them.
    """
    order = {prefix: index for index, prefix in enumerate(prefixes)}
    # A prefix microbatch may hold several branches. It needs what any of them reads, whichever is wanted.
    required: dict[Microbatch, set[Microbatch]] = {}

    def find_required(reads: Iterable[tuple[Microbatch, ...]]) -> set[Microbatch]:
        return set().union(*(required[last] for last in {earlier[-1] for earlier in reads if earlier}))

    for prefix in prefixes:
        required[prefix] = {prefix} | find_required(part.prefixes for part in prefix.slices)
    needs = [sorted(find_required(each.loss_seqs.values()), key=order.__getitem__) for each in microbatches]
    last_consumer = {prefix: index for index, needed in enumerate(needs) for prefix in needed}
    passes, cached = [], set[Microbatch]()
    for index, (microbatch, needed) in enumerate(zip(microbatches, needs)):
        passes += [Pass(prefix, backward=False) for prefix in needed if prefix not in cached]
        cached.update(needed)
        frees = tuple(prefix for prefix in needed if last_consumer[prefix] == index)
        passes.append(Pass(microbatch, backward=False, frees=frees))
    return passes


def schedule_training(scoring_passes: list[Pass]) -> list[Pass]:
    """Convert a forward-only schedule into one for training, in which every microbatch runs backward.

    A microbatch that caches a prefix's keys and values for later microbatches runs twice: forward only at
    first, and then forward and backward after the last microbatch that reads it.
    """
    passes = []
    for microbatch, _, frees in scoring_passes:
        passes.append(Pass(microbatch, backward=not microbatch.is_prefix))
        passes += [Pass(prefix, backward=True, frees=(prefix,)) for prefix in reversed(frees)]
    return passes


def pad_with_dummies(by_rank: list[list[Pass]], dummy: Pass) -> list[list[Pass]]:
    """Append dummy passes until every rank has the same number of passes."""
    count = max(map(len, by_rank))
    return [passes + [dummy] * (count - len(passes)) for passes in by_rank]


def align_ranks(by_rank: list[list[Pass]], dummy: Microbatch) -> list[list[Pass]]:
    """Line up the ranks' schedules so that at any time all ranks run backward or none does, as FSDP needs.

    While another rank runs a forward-only pass to cache a prefix's keys and values for its later
    microbatches, a rank runs its own next forward-only pass early. If it has none, it runs the `dummy`
    microbatch.
    """
    backwards = [[pass_ for pass_ in passes if pass_.backward] for passes in by_rank]
    forward_groups = [_group_forward_passes(passes) for passes in by_rank]
    aligned: list[list[Pass]] = [[] for _ in by_rank]
    for index, backward_passes in enumerate(zip(*pad_with_dummies(backwards, Pass(dummy, backward=True)))):
        due = [
            groups.popleft()[1] if groups and groups[0][0] == index else deque() for groups in forward_groups
        ]
        while any(due):
            for passes, group, later_groups in zip(aligned, due, forward_groups):
                if not group and later_groups:
                    group = later_groups[0][1]  # only the next group runs early, to bound cached keys/values
                passes.append(group.popleft() if group else Pass(dummy, backward=False))
        for passes, pass_ in zip(aligned, backward_passes):
            passes.append(pass_)
    return aligned


def _group_forward_passes(passes: list[Pass]) -> deque[tuple[int, deque[Pass]]]:
    """Group consecutive forward-only passes. Return `(number of earlier backward passes, group)` for each."""
    groups, num_backward = dict[int, deque[Pass]](), 0
    for pass_ in passes:
        if pass_.backward:
            num_backward += 1
        else:
            groups.setdefault(num_backward, deque()).append(pass_)
    return deque(groups.items())
