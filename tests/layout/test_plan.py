import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from padless.batch import Batch
from padless.layout.padding import Padding
from padless.layout.plan import DUMMY_TOKENS, LAYOUTS, Planner
from padless.layout.rows import Layout
from tests.building import sequence
from tests.layout.strategies import batches

planners = st.builds(
    lambda layout, limit, sort, ranks, gpu: Planner(
        layout, **limit, sort=sort, ranks=ranks, sharing_costs=gpu
    ),
    st.sampled_from(LAYOUTS),
    st.one_of(*(st.fixed_dictionaries({k: st.integers(1, n)}) for k, n in (("max_tokens", 80), ("size", 5)))),
    st.booleans(),
    st.integers(1, 4),
    st.booleans(),
)


@settings(max_examples=300, derandomize=True, deadline=None)
@given(batches(), planners, st.randoms(use_true_random=True))
def test_a_plan_runs_each_row_once_within_its_limits(batch, planner, random):
    unit = 2 if batch.paired else 1
    kept = [row + i for row in range(0, len(batch), unit) if random.random() < 0.8 for i in range(unit)]
    plan = planner.plan(batch, kept)
    microbatches = [rows for share in plan.microbatches for rows in share]

    assert sorted(row for rows in microbatches for row in rows) == kept
    assert len(plan.microbatches) == planner.ranks
    assert len({len(share) for share in plan.microbatches}) == 1
    fed = pads = 0
    for rows in filter(None, microbatches):
        inputs = Layout(plan.layout_of(rows))(batch.select(rows))
        assert inputs.input_ids.numel() == plan.positions(rows)
        fed += inputs.input_ids.numel()
        pads += 0 if inputs.attention_mask is None else int((inputs.attention_mask == 0).sum())
        if planner.size:
            assert len(rows) <= planner.size * unit
        else:
            assert inputs.input_ids.numel() <= planner.max_tokens or len(rows) == unit
        if batch.paired:
            assert all(a % 2 == 0 and b == a + 1 for a, b in zip(rows[0::2], rows[1::2], strict=True))

    dummies = microbatches.count([]) * DUMMY_TOKENS
    figures = {name.removeprefix("padding/"): value for name, value in Padding.of(plan).metrics().items()}
    assert (figures["computed_tokens"], figures["pad_tokens"]) == (fed + dummies, pads + dummies)
    assert figures["real_tokens"] == sum(len(member.tokens) for member in batch.sequences)
    assert figures["shared_tokens"] == 0 or (
        planner.layout == "shared_prefix" and figures["shared_tokens"] > 0
    )
    as_global = Padding.of(planner.with_layout("global").plan(batch, kept)).metrics()
    assert figures["global_ratio"] == as_global["padding/ratio"]


@settings(max_examples=100, derandomize=True, deadline=None)
@given(batches(), st.integers(1, 200))
def test_each_layout_computes_no_more_than_the_one_before(batch, budget):
    computed = [Padding.of(Planner(layout, budget).plan(batch)).computed for layout in LAYOUTS]
    assert computed == sorted(computed, reverse=True)


def distinct(lengths):
    return Batch.of([sequence([row + 1], [1] * (length - 1))] for row, length in enumerate(lengths))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_eight_sevens_under_a_budget_of_eight(layout):
    assert len(Planner(layout, 8).plan(distinct([7] * 8)).microbatches[0]) == 8


def test_a_dense_microbatch_costs_rows_times_width():
    batch = distinct([10, 2, 2, 2])
    assert Planner("per_microbatch", 20).plan(batch).microbatches == [[[0, 1], [2, 3]]]
    assert Planner("packed", 20).plan(batch).microbatches == [[[0, 1, 2, 3]]]


def test_without_sort_a_fixed_size_cuts_in_the_batch_order():
    batch = distinct([2, 9, 3, 8])
    assert Planner("per_microbatch", size=2, sort=False).plan(batch).microbatches == [[[0, 1], [2, 3]]]
    assert Planner("per_microbatch", size=2).plan(batch).microbatches == [[[1, 3], [2, 0]]]


def test_a_group_stays_together_if_it_fits_and_a_common_start_is_computed_once():
    shots = list(range(100, 150))
    batch = Batch.of(
        [sequence([*shots, *[group] * 10], [sample] * 5) for sample in range(4)] for group in range(3)
    )
    assert Padding.of(Planner("shared_prefix", 1000).plan(batch)).computed == 50 + 3 * (10 + 4 * 5)
    tight = Planner("shared_prefix", 100).plan(batch)
    assert [{batch.groups[row] for row in rows} for rows in tight.microbatches[0]] == [{0}, {1}, {2}]


@pytest.mark.parametrize(
    ("common", "own", "shares"),
    [(5, 200, False), (20, 200, False), (60, 200, True), (3000, 300, True), (3000, 13000, False)],
)
def test_on_a_gpu_a_start_is_shared_only_where_that_repays_the_copies(common, own, shares):
    batch = Batch.of([sequence([0] * common, [row + 1] * own)] for row in range(8))
    on_cpu, on_gpu = (Planner("shared_prefix", 10**6, sharing_costs=gpu).plan(batch) for gpu in (False, True))
    assert Padding.of(on_cpu).computed == common + 8 * own
    assert Padding.of(on_gpu).computed == (1 if shares else 8) * common + 8 * own


def test_on_a_gpu_each_microbatch_decides_for_itself():
    header = [0] * 5
    groups = [[sequence([*header, *[1] * 95], [row] * 25) for row in range(4)]]
    groups += [[sequence(header, [2 + row] * 95)] for row in range(4)]
    plan = Planner("shared_prefix", 200, sharing_costs=True).plan(Batch.of(groups))
    assert [plan.layout_of(rows) for rows in plan.microbatches[0]] == ["shared_prefix", "packed", "packed"]


@pytest.mark.parametrize(("ranks", "group_size"), [(8, 1), (64, 1), (8, 8), (64, 8)])
def test_ranks_are_balanced(ranks, group_size):
    rng = np.random.default_rng(0)
    prompts = [[group] * rng.integers(40, 120) for group in range(16 * ranks // group_size)]
    batch = Batch.of(
        [sequence(p, [i] * int(rng.lognormal(4.6, 0.4))) for i in range(group_size)] for p in prompts
    )
    padding = Padding.of(Planner("shared_prefix", 4096, ranks=ranks).plan(batch))
    assert 1 <= padding.metrics()["padding/imbalance"] < 1.05
