"""The order in which microbatches run."""

from collections import deque
from itertools import chain
from typing import NamedTuple

from padless.layout.microbatch import Microbatch


class Pass(NamedTuple):
    microbatch: Microbatch
    backward: bool
    frees: tuple[Microbatch, ...] = ()  # the held microbatches that nothing after it reads


def scoring_passes(microbatches: list[Microbatch], all_held: list[Microbatch]) -> list[Pass]:
    """Each held microbatch runs before its first reader. In `all_held` it follows those that it reads."""
    order = {held: index for index, held in enumerate(all_held)}
    needs = [
        sorted(set(chain.from_iterable(microbatch.loss_seqs.values())), key=order.__getitem__)
        for microbatch in microbatches
    ]
    last_reader = {held: index for index, needed in enumerate(needs) for held in needed}
    passes, kept = [], set[Microbatch]()
    for index, (microbatch, needed) in enumerate(zip(microbatches, needs)):
        passes += [Pass(held, backward=False) for held in needed if held not in kept]
        kept.update(needed)
        passes.append(Pass(microbatch, False, tuple(held for held in needed if last_reader[held] == index)))
    return passes


def training_passes(scoring: list[Pass]) -> list[Pass]:
    """And again after its last, when all its gradients are in."""
    passes = []
    for microbatch, _, frees in scoring:
        passes.append(Pass(microbatch, backward=not microbatch.is_prefix))
        passes += [Pass(held, backward=True, frees=(held,)) for held in reversed(frees)]
    return passes


def padded(shares: list[list[Pass]], dummy: Pass) -> list[list[Pass]]:
    most = max(map(len, shares))
    return [share + [dummy] * (most - len(share)) for share in shares]


def in_step(shares: list[list[Pass]], dummy: Microbatch) -> list[list[Pass]]:
    """Under FSDP all ranks run backward together, or none does.

    Rather than wait while another rank runs forward, a rank runs its own next held microbatches early.
    """
    backwards = padded([[each for each in share if each.backward] for share in shares], Pass(dummy, True))
    forwards = [_runs_of_forwards(share) for share in shares]
    passes: list[list[Pass]] = [[] for _ in shares]
    for turn, together in enumerate(zip(*backwards)):
        due = [runs.popleft()[1] if runs and runs[0][0] == turn else deque() for runs in forwards]
        while any(due):
            for own, now, later in zip(passes, due, forwards):
                run = now or (later[0][1] if later else None)  # one run ahead at most, to bound the memory
                own.append(run.popleft() if run else Pass(dummy, False))
        for own, each in zip(passes, together):
            own.append(each)
    return passes


def _runs_of_forwards(passes: list[Pass]) -> deque[tuple[int, deque[Pass]]]:
    """Each with the number of backward passes before it."""
    runs, turn = dict[int, deque[Pass]](), 0
    for each in passes:
        if each.backward:
            turn += 1
        else:
            runs.setdefault(turn, deque()).append(each)
    return deque(runs.items())
