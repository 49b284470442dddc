"""The order in which a rank runs its microbatches, forward and backward."""

from collections import deque
from itertools import chain
from typing import NamedTuple

from padless.layout.microbatch import FORWARD_COST, Microbatch, PlanLimits


class Pass(NamedTuple):
    """One run of the model on a microbatch: forward, and then backward too if `backward` is set."""

    microbatch: Microbatch
    backward: bool
    frees: tuple[Microbatch, ...] = ()  # the prefix microbatches whose cache can be dropped afterwards

    def cost(self, limits: PlanLimits) -> float:
        """Estimate the pass's work, in tokens that run forward and backward."""
        return limits.cost(self.microbatch.spans) * (1 if self.backward else FORWARD_COST)


def schedule_scoring(microbatches: list[Microbatch], prefixes: list[Microbatch]) -> list[Pass]:
    """Return forward-only passes, with each prefix microbatch scheduled just before its first consumer.

    In `prefixes`, each prefix microbatch must come after those that it reads.
    """
    order = {prefix: index for index, prefix in enumerate(prefixes)}
    needs = [
        sorted(set(chain.from_iterable(microbatch.loss_seqs.values())), key=order.__getitem__)
        for microbatch in microbatches
    ]
    last_consumer = {prefix: index for index, needed in enumerate(needs) for prefix in needed}
    passes, cached = [], set[Microbatch]()
    for index, (microbatch, needed) in enumerate(zip(microbatches, needs)):
        passes += [Pass(prefix, backward=False) for prefix in needed if prefix not in cached]
        cached.update(needed)
        frees = tuple(prefix for prefix in needed if last_consumer[prefix] == index)
        passes.append(Pass(microbatch, backward=False, frees=frees))
    return passes


def schedule_training(scoring_passes: list[Pass]) -> list[Pass]:
    """Turn forward-only passes into an update's. A cached prefix runs backward after its last consumer."""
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
    """Line up the ranks' passes so that in each one all ranks run backward or none does, as FSDP requires.

    While another rank runs a forward-only pass, a rank runs its own next prefix microbatch early, or else a
    dummy.
    """
    backwards = [[pass_ for pass_ in passes if pass_.backward] for passes in by_rank]
    forward_runs = [_group_forward_passes(passes) for passes in by_rank]
    aligned: list[list[Pass]] = [[] for _ in by_rank]
    for turn, backward_passes in enumerate(zip(*pad_with_dummies(backwards, Pass(dummy, backward=True)))):
        due = [runs.popleft()[1] if runs and runs[0][0] == turn else deque() for runs in forward_runs]
        while any(due):
            for passes, run, later_runs in zip(aligned, due, forward_runs):
                if not run and later_runs:
                    run = later_runs[0][1]  # at most one run early, to bound the prefix cache
                passes.append(run.popleft() if run else Pass(dummy, backward=False))
        for passes, pass_ in zip(aligned, backward_passes):
            passes.append(pass_)
    return aligned


def _group_forward_passes(passes: list[Pass]) -> deque[tuple[int, deque[Pass]]]:
    """Return each run of consecutive forward-only passes, with the number of backward passes before it."""
    runs, turn = dict[int, deque[Pass]](), 0
    for pass_ in passes:
        if pass_.backward:
            turn += 1
        else:
            runs.setdefault(turn, deque()).append(pass_)
    return deque(runs.items())
