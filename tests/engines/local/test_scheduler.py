"""The block table and the scheduler, on a cache that stores each token's whole start in place of its keys."""

import random
from collections import Counter, deque

import numpy as np
import pytest

from padless.engines.interface import Request
from padless.engines.local import scheduler
from padless.engines.local.block_manager import BlockManager

BLOCK_SIZE, LONGEST = 4, 48


def slots_of(path, length):
    return [(block.index, offset) for block, count in path.spans(length) for offset in range(count)]


@pytest.mark.parametrize(("blocks", "burst"), [(12, 1), (12, 5), (30, 1), (30, 5), (400, 3)])
def test_every_request_ends_and_reads_its_own_start(blocks, burst, monkeypatch):
    monkeypatch.setattr(scheduler, "HEADROOM", 0)
    rng, table, stored, seen = random.Random(0), BlockManager(blocks, BLOCK_SIZE), {}, Counter()
    planner, waiting, histories = scheduler.Scheduler(table, 8, burst), deque(), [[0]]

    def write(path, ids, first):
        for place, slot in list(enumerate(slots_of(path, len(ids))))[first:]:
            stored[slot] = ids[: place + 1]

    while seen["submitted"] < 150 or waiting or planner.running:
        if seen["submitted"] < 150:
            prompt = rng.choice(histories)[: rng.randint(1, 30)] + rng.choices(range(2), k=rng.randint(0, 4))
            waiting.append(Request(np.array(prompt), 0, rng.randint(1, LONGEST - len(prompt)), 1.0))
            seen["submitted"] += 1
        before = set(planner.running)
        prefills, steps = planner.schedule(waiting)
        seen["preempted"] += len(before - set(planner.running))
        seen["reused"] += sum(prefill.start for prefill in prefills)
        starts = {prefill.block_table: prefill.start for prefill in prefills}
        for request, path in planner.running.items():
            write(path, (request.prompt.tolist() + request.ids)[:-1], starts.get(path, path.length))

        for request, path in planner.running.items():
            drawn = rng.choices(range(2), k=steps)
            fed = (request.prompt.tolist() + request.ids + drawn)[:-1]
            write(path, fed, path.length)
            assert [stored[slot] for slot in slots_of(path, len(fed))] == [
                fed[: n + 1] for n in range(len(fed))
            ]
            request.ended = rng.random() < 0.05
            request.ids += drawn[: rng.randint(1, steps) if request.ended else steps]
        finished = [r for r in planner.running if r.ended or len(r.ids) == r.max_new_tokens]
        planner.update(finished)
        histories += [request.prompt.tolist() + request.ids for request in finished]

    assert len(histories) == 151 and table.num_available == blocks >= len(table.blocks)
    assert seen["reused"] > 100 and bool(seen["preempted"]) == (blocks < 400)


def test_the_history_that_was_used_longest_ago_is_evicted_first_and_from_its_end():
    table = BlockManager(4, BLOCK_SIZE)

    def run(ids):
        table.acquire(path := table.match_prefix(ids))
        table.allocate(path, len(ids))
        table.append(path, ids[path.length :])
        table.free(path)

    for ids in ([1] * 8, [2] * 8, [1] * 8, [3] * 4):
        run(ids)
    assert [table.match_prefix([token] * 8).length for token in (1, 2, 3)] == [8, 4, 4]
