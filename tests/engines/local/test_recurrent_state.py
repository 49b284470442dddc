"""Snapshots of recurrent states, on a fake cache whose slots store all the tokens that a state has seen."""

import random
from collections import Counter, deque

import numpy as np
import pytest

from padless.engines.interface import Request
from padless.engines.local import scheduler
from padless.engines.local.block_manager import BlockManager
from padless.engines.local.recurrent_state import StateManager

STOP, STOP_STRING = 2, 3
PREFIX = list(range(100, 130))


class Simulation:
    def __init__(self, blocks=400, rows=8, snapshots=16, burst=1, multi_turn=True):
        self.states, self.slots = StateManager(rows, snapshots, multi_turn), [None] * (rows + snapshots)
        self.scheduler = scheduler.Scheduler(BlockManager(blocks, 8), rows, burst, self.states)
        self.waiting, self.seen = deque(), Counter()

    def submit(self, prompt, limit=5):
        self.waiting.append(request := Request(np.array(prompt), 0, limit, 1.0))
        return request

    def advance(self, draw=lambda: 1):
        before = set(self.scheduler.running)
        prefills, steps = self.scheduler.schedule(self.waiting)
        self.seen["preempted"] += len(before - set(self.scheduler.running))
        for source, target in self.states.take_copies():
            self.slots[target] = self.slots[source]
        for _, start, tokens, source, targets in (piece for each in prefills for piece in each.split(7)):
            state = [] if source is None else self.slots[source]
            assert len(state) == start
            self.seen.update(prefilled=len(tokens), resumed=source is not None and source >= 8)
            for target in targets:
                self.slots[target] = state + tokens

        for slot, request in enumerate(self.scheduler.rows):
            ids = request.prompt.tolist() + request.ids
            assert self.slots[slot] == ids[:-1]
            for _ in range(steps):
                self.slots[slot] = ids
                ids = [*ids, draw()]
                if not request.ended:
                    request.ids.append(ids[-1])
                    request.ended = ids[-1] in (STOP, STOP_STRING)
                if ids[-1] == STOP:
                    break
        finished = [r for r in self.scheduler.running if r.ended or len(r.ids) == r.max_new_tokens]
        self.scheduler.update(finished, frozenset([STOP]))
        return finished

    def prefilled(self, *prompts, draw=lambda: 1):
        self.seen.clear()
        for prompt in prompts:
            self.submit(prompt)
        while self.waiting or self.scheduler.running:
            self.advance(draw)
        return self.seen["prefilled"]


@pytest.mark.parametrize(
    ("blocks", "snapshots", "burst"), [(6, 1, 1), (8, 2, 5), (15, 3, 1), (15, 30, 5), (400, 4, 3)]
)
def test_every_request_decodes_from_the_recurrent_state_of_its_own_tokens(
    blocks, snapshots, burst, monkeypatch
):
    monkeypatch.setattr(scheduler, "HEADROOM", 0)
    rng, run, histories = random.Random(0), Simulation(blocks, 8, snapshots, burst), [[0]]
    submitted = 0
    while submitted < 300 or run.waiting or run.scheduler.running:
        if submitted < 300 and len(run.waiting) < 4:
            prompt = rng.choice(histories[-4:])[: rng.randint(1, 30)] + rng.choices(
                range(2), k=rng.randint(0, 4)
            )
            for _ in range(rng.randint(1, 3)):
                run.submit(prompt, rng.randint(1, 48 - len(prompt)))
                submitted += 1
        finished = run.advance(lambda: rng.choices(range(4), (20, 20, 1, 1))[0])
        histories += [request.prompt.tolist() + request.ids for request in finished]
    assert run.seen["resumed"] and bool(run.seen["preempted"]) == (blocks < 400)


@pytest.mark.parametrize("rows", [16, 3])  # all groups at once, and not even one
def test_a_common_prefix_and_each_distinct_prompt_are_prefilled_only_once(rows):
    prompts = [[*PREFIX, *[10 + group] * 5] for group in range(4) for _ in range(4)]
    assert Simulation(rows=rows, snapshots=2, multi_turn=False).prefilled(*prompts) == len(PREFIX) + 4 * 4


def test_a_prefix_is_prefilled_again_by_its_second_request_and_then_cached():
    run = Simulation()
    assert [run.prefilled([*PREFIX, *[token] * 5]) for token in (10, 11, 12, 13)] == [34, 34, 4, 4]


@pytest.mark.parametrize(("burst", "end", "again"), [(1, STOP_STRING, 0), (4, STOP, 0), (4, STOP_STRING, 2)])
def test_the_next_chat_turn_reuses_the_recurrent_state_unless_decoding_overshot_the_reply(burst, end, again):
    run = Simulation(burst=burst)
    run.prefilled(PREFIX, draw=iter([1, end, 1, 1]).__next__)
    assert run.prefilled([*PREFIX, 1, end, 7, 8, 9]) == 3 + again


def test_an_edited_chat_history_restarts_from_the_last_saved_state_before_the_edit():
    run = Simulation()
    run.prefilled(PREFIX)
    assert run.prefilled([*PREFIX, 1, 1, 7, 8, 9]) == 5, "from the end of the first prompt"
    assert run.prefilled([*PREFIX, 1, 1, 6, 6]) == 1, "from where the second left the first"
