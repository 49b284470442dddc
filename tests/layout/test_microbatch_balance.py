"""Under FSDP a pass lasts as long as its slowest rank, so ranks should have equal work in each pass."""

from dataclasses import replace

import numpy as np
import pytest

from padless.batch import Batch
from padless.layout import plan as planning
from padless.layout.microbatch import FORWARD_COST
from padless.layout.microbatch_balance import PASS_COST
from padless.layout.padding_stats import PaddingStats
from padless.layout.plan import Planner
from tests.building import sequence

SHAPES = {
    "sft": {"prompts": 128, "replies": 1, "prompt": 8, "cap": 4096},
    "grpo": {"prompts": 64, "replies": 8, "prompt": 150},
    "dpo": {"prompts": 128, "replies": 2, "prompt": 300, "reply": 400},
    "few-shot": {"prompts": 32, "replies": 8, "prompt": 80, "reply": 300, "header": 2000},
    "documents": {"prompts": 32, "replies": 4, "prompt": 6000, "reply": 400},
    "long tail": {"prompts": 256, "replies": 1, "prompt": 8, "reply": 1500, "cap": 7000},
}


def random_batch(prompts, replies, prompt, reply=900, cap=2048, header=0, seed=0):
    rng = np.random.default_rng(seed)

    def draw(count):
        return rng.integers(0, 150_000, int(count)).tolist()

    common = draw(header)
    starts = [common + draw(prompt) for _ in range(prompts)]
    groups = [
        [sequence(start, draw(np.clip(rng.lognormal(np.log(reply), 0.5), 16, cap))) for _ in range(replies)]
        for start in starts
    ]
    return Batch.of(groups, paired=replies == 2)


def planner(budget, ranks=8, layout="shared_prefix"):
    return Planner(layout, budget, ranks=ranks, hidden_size=4096)


def costs(plan):
    """Return the estimated cost of each pass, as `[rank, pass]`."""
    cost = plan.planner.cost
    return np.array(
        [
            [cost(pass_.microbatch.spans) * (1 if pass_.backward else FORWARD_COST) for pass_ in passes]
            for passes in plan.passes
        ]
    )


def duration(plan):
    return (costs(plan).max(axis=0) + PASS_COST).sum()


def peak_cached_tokens(plan):
    changes = [
        [
            pass_.microbatch.is_prefix * pass_.microbatch.num_tokens * (1 - 2 * pass_.backward)
            for pass_ in passes
        ]
        for passes in plan.passes
    ]
    return np.cumsum(changes, axis=1).max()


def seq_ids_by_rank(plan):
    return [
        sorted(seq_id for pass_ in passes for seq_id in pass_.microbatch.loss_seqs) for passes in plan.passes
    ]


@pytest.fixture
def greedy(monkeypatch):
    def plan(planner, batch):
        with monkeypatch.context() as patch:
            patch.setattr(planning, "can_balance_passes", lambda _: False)
            return planner.plan(batch)

    return plan


@pytest.mark.parametrize("budget", [4864, 7024, 8192])
@pytest.mark.parametrize("shape", ["sft", "grpo", "dpo", "few-shot"])
def test_microbatches_are_balanced_across_ranks_and_few_and_still_share_prefixes(shape, budget, greedy):
    batch = random_batch(**SHAPES[shape])
    plan = planner(budget).plan(batch)
    assert costs(plan).max(axis=0).sum() < 1.02 * costs(plan).sum(axis=1).mean()
    assert (
        PaddingStats.from_plan(plan).computed
        < 1.02 * PaddingStats.from_plan(greedy(planner(budget), batch)).computed
    )
    sizes = np.array(
        [
            [pass_.microbatch.num_tokens * bool(pass_.microbatch.loss_seqs) for pass_ in passes]
            for passes in plan.passes
        ]
    )
    assert sizes.max() <= budget
    assert sizes.any(axis=0).sum() <= np.ceil(1.03 * sizes.sum(axis=1).mean() / budget)


@pytest.mark.parametrize(("ranks", "layout"), [(2, "shared_prefix"), (8, "packed"), (64, "shared_prefix")])
def test_microbatches_are_balanced_on_any_number_of_ranks(ranks, layout):
    plan = planner(8192, ranks, layout).plan(random_batch(**SHAPES["sft"] | {"prompts": 20 * ranks}))
    assert costs(plan).max(axis=0).sum() < 1.01 * costs(plan).sum(axis=1).mean()


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("shape", "most"), [("documents", 1), ("long tail", 0.9)])
def test_with_cached_prefixes_balancing_is_no_slower_than_greedy_packing_and_caches_no_more(
    shape, most, seed, greedy
):
    batch = random_batch(**SHAPES[shape], seed=seed)
    plan, before = planner(4864).plan(batch), greedy(planner(4864), batch)
    assert duration(plan) <= most * duration(before)
    assert 0 < peak_cached_tokens(plan) <= peak_cached_tokens(before)


def test_replanning_for_another_model_is_balanced_and_keeps_each_sequence_on_its_rank():
    plan = planner(4864).plan(random_batch(**SHAPES["grpo"]))
    other = plan.for_planner(planner(8192))
    assert seq_ids_by_rank(other) == seq_ids_by_rank(plan)
    assert costs(other).max(axis=0).sum() < 1.02 * costs(other).sum(axis=1).mean()


@pytest.mark.parametrize(
    "change", [{"ranks": 1}, {"layout": "per_microbatch"}, {"sort": False}, {"max_tokens": None, "size": 4}]
)
def test_microbatches_are_not_rebalanced_with_one_rank_or_padding_or_a_fixed_order_or_size(change, greedy):
    batch, chosen = random_batch(**SHAPES["sft"]), replace(planner(4864), **change)
    assert np.array_equal(costs(chosen.plan(batch)), costs(greedy(chosen, batch)))
