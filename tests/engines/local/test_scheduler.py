"""The block manager and the scheduler, on a fake KV cache whose slots store each token's prefix."""

import random
from collections import Counter, deque

import numpy as np
import pytest

from padless.engines.interface import Request
from padless.engines.local import scheduler
from padless.engines.local.block_manager import BlockManager

BLOCK_SIZE, LONGEST = 4, 48


def slots_of(block_table, length):
    return [(block.index, offset) for block, count in block_table.spans(length) for offset in range(count)]


@pytest.mark.parametrize(("blocks", "burst"), [(12, 1), (12, 5), (30, 1), (30, 5), (400, 3)])
def test_every_request_finishes_and_its_kv_blocks_hold_its_own_tokens(blocks, burst, monkeypatch):
    monkeypatch.setattr(scheduler, "HEADROOM", 0)
    rng, block_manager, stored, seen = random.Random(0), BlockManager(blocks, BLOCK_SIZE), {}, Counter()
    batch_scheduler, waiting, histories = scheduler.Scheduler(block_manager, 8, burst), deque(), [[0]]

    def write(block_table, ids, first):
        for position, slot in list(enumerate(slots_of(block_table, len(ids))))[first:]:
            stored[slot] = ids[: position + 1]

    while seen["submitted"] < 150 or waiting or batch_scheduler.running:
        if seen["submitted"] < 150:
            prompt = rng.choice(histories)[: rng.randint(1, 30)] + rng.choices(range(2), k=rng.randint(0, 4))
            waiting.append(Request(np.array(prompt), 0, rng.randint(1, LONGEST - len(prompt)), 1.0))
            seen["submitted"] += 1
        before = set(batch_scheduler.running)
        prefills, steps = batch_scheduler.schedule(waiting)
        seen["preempted"] += len(before - set(batch_scheduler.running))
        seen["reused"] += sum(prefill.start for prefill in prefills)
        starts = {prefill.block_table: prefill.start for prefill in prefills}
        for request, block_table in batch_scheduler.running.items():
            write(
                block_table,
                (request.prompt.tolist() + request.ids)[:-1],
                starts.get(block_table, block_table.length),
            )

        for request, block_table in batch_scheduler.running.items():
            sampled = rng.choices(range(2), k=steps)
            fed = (request.prompt.tolist() + request.ids + sampled)[:-1]
            write(block_table, fed, block_table.length)
            assert [stored[slot] for slot in slots_of(block_table, len(fed))] == [
                fed[: n + 1] for n in range(len(fed))
            ]
            request.ended = rng.random() < 0.05
            request.ids += sampled[: rng.randint(1, steps) if request.ended else steps]
        finished = [r for r in batch_scheduler.running if r.ended or len(r.ids) == r.max_new_tokens]
        batch_scheduler.update(finished)
        histories += [request.prompt.tolist() + request.ids for request in finished]

    assert len(histories) == 151 and block_manager.num_available == blocks >= len(block_manager.blocks)
    assert seen["reused"] > 100 and bool(seen["preempted"]) == (blocks < 400)


def test_eviction_starts_with_the_last_block_of_the_least_recently_used_sequence():
    block_manager = BlockManager(4, BLOCK_SIZE)

    def run(ids):
        block_manager.acquire(block_table := block_manager.match_prefix(ids))
        block_manager.allocate(block_table, len(ids))
        block_manager.append(block_table, ids[block_table.length :])
        block_manager.free(block_table)

    for ids in ([1] * 8, [2] * 8, [1] * 8, [3] * 4):
        run(ids)
    assert [block_manager.match_prefix([token] * 8).length for token in (1, 2, 3)] == [8, 4, 4]
