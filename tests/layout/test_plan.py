"""A plan computes every token once, within the limits, and shares and caches prefixes where that pays."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from padless.batch import Batch
from padless.images.identity import image_runs
from padless.layout.inputs import Layout
from padless.layout.microbatch import LAYOUTS
from padless.layout.padding_stats import PaddingStats
from padless.layout.plan import Planner
from padless.layout.trie import PrefixTrie
from tests.building import episode, sequence
from tests.layout.strategies import batches, episodes, forests, trunks, with_images

planners = st.builds(
    lambda layout, limit, sort, ranks, gpu, cuts: Planner(
        layout, **limit, sort=sort, ranks=ranks, sharing_costs=gpu, across_passes=cuts
    ),
    st.sampled_from([*LAYOUTS, *["shared_prefix"] * 3]),
    st.one_of(
        st.fixed_dictionaries({key: st.integers(1, most)})
        for key, most in (("max_tokens", 12), ("max_tokens", 80), ("size", 5))
    ),
    st.booleans(),
    st.integers(1, 4),
    st.booleans(),
    st.sampled_from([True, True, False]),
)


def members(plan):
    return [[part.seq_id for part in each.microbatch.slices] for each in plan.scoring_passes[0]]


def trie_size(sequences):
    return len({tuple(s.tokens[:end]) for s in sequences for end in range(1, len(s.tokens) + 1)})


def simulate_passes(passes, batch):
    """Simulate a rank's passes on token ids. Return the context that each response token was given."""
    store, waiting, contexts = {}, set(), {}
    for microbatch, backward, _ in (each for each in passes if each.microbatch.slices):
        inputs = Layout(microbatch.layout).inputs(microbatch)
        ids = inputs.input_ids.flatten().tolist()
        assert len(ids) == microbatch.num_tokens
        ids += [token for key in inputs.read_spans for token in store[key]]
        if not backward:
            store |= {key: ids[span.start : span.stop] for key, span in inputs.write_spans.items()}
            waiting.add(microbatch)
            continue
        assert {prefix for prefixes in microbatch.loss_seqs.values() for prefix in prefixes} <= waiting
        if microbatch.is_prefix:
            waiting.remove(microbatch)
            store = {key: tokens for key, tokens in store.items() if key not in inputs.write_spans}
        if inputs.segments:
            paths = [segment.positions.tolist() for segment in inputs.segments]
        else:
            rows = Layout(microbatch.layout).arrange(microbatch)[0]
            paths = [row.tolist() for _, row in sorted(zip((p.seq_id for p in microbatch.slices), rows))]
        predictions = iter(inputs.output_index.tolist())
        for (seq_id, predicted), path in zip(microbatch.target_positions.items(), paths, strict=True):
            for position, prediction in zip(predicted.tolist(), predictions):
                seen = path[: path.index(inputs.logit_positions[prediction]) + 1]
                assert (seq_id, position) not in contexts
                contexts[seq_id, position] = [
                    *(ids[position] for position in seen),
                    int(inputs.targets[prediction]),
                ]
    assert not (waiting or store)
    return contexts


@settings(max_examples=100, derandomize=True, deadline=None)
@given(with_images(), planners)
def test_no_plan_cuts_an_image_that_must_stay_whole_and_only_such_an_image_exceeds_the_budget(batch, planner):
    plan = replace(planner, whole_images=True).plan(batch)
    covered = [np.zeros(len(member.tokens), int) for member in batch.sequences]
    for microbatch in (each.microbatch for share in plan.scoring_passes for each in share):
        for seq_id, start, new_start, stop, _ in microbatch.slices:
            covered[seq_id][start:stop] += 1
            runs = image_runs(batch.sequences[seq_id].tokens)
            assert not any(cut in run[1:] for run in runs for cut in (start, new_start, stop))
            if planner.splits_sequences and microbatch.num_tokens > planner.max_tokens:
                assert range(start, stop) in runs and stop - start == microbatch.num_tokens
    assert all((counts == 1).all() for counts in covered)


@settings(max_examples=400, derandomize=True, deadline=None)
@given(st.one_of(batches(), episodes(), trunks(), forests()), planners, st.randoms(use_true_random=True))
def test_every_plan_predicts_each_token_once_with_the_right_context_and_within_the_size_limits(
    batch, planner, random
):
    unit = 2 if batch.paired else 1
    kept = [row + i for row in range(0, len(batch), unit) if random.random() < 0.8 for i in range(unit)]
    plan = planner.plan(batch, kept)
    sequences = {seq_id: batch.sequences[seq_id] for row in kept for seq_id in batch.seq_ids[row]}

    assert len(plan.passes) == planner.ranks
    assert len({tuple(each.backward for each in share) for share in plan.passes}) == 1
    contexts = [simulate_passes(share, batch) for share in plan.passes]
    assert sorted(item for own in contexts for item in own.items()) == [
        ((seq_id, position), member.tokens[: position + 1].tolist())
        for seq_id, member in sequences.items()
        for position in member.response_positions.tolist()
    ]

    passes = [each for share in plan.passes for each in share]
    ends = [list(each.microbatch.loss_seqs) for each in passes]
    assert sorted(seq_id for seq_ids in ends for seq_id in seq_ids) == list(sequences)
    units = [{batch.seq_rows[seq_id] // unit for seq_id in seq_ids} for seq_ids in ends]
    assert sum(map(len, units)) == len(kept) // unit
    fed, pads = {True: 0, False: 0}, 0
    for microbatch, backward, _ in (each for each in passes if each.backward or each.microbatch.slices):
        inputs = Layout(planner.layout).inputs(microbatch)
        fed[backward] += inputs.input_ids.numel()
        pads += backward * int((inputs.seq_counts == 0).sum())
        if planner.size:
            assert len(microbatch.slices) <= planner.size * unit
        elif planner.splits_sequences or len(microbatch.slices) > unit:
            assert not microbatch.slices or inputs.input_ids.numel() <= planner.max_tokens
        assert planner.splits_sequences or not inputs.read_spans

    metrics = {
        name.removeprefix("padding/"): value for name, value in PaddingStats.from_plan(plan).metrics().items()
    }
    assert [metrics[f"{name}_tokens"] for name in ("computed", "repeated", "pad")] == [*fed.values(), pads]
    assert metrics["real_tokens"] == sum(len(member.tokens) for member in batch.sequences)
    assert metrics["distinct_tokens"] == trie_size(sequences.values()) <= metrics["computed_tokens"]
    assert metrics["shared_tokens"] == 0 or (
        planner.layout == "shared_prefix" and metrics["shared_tokens"] > 0
    )
    as_global = PaddingStats.from_plan(planner.with_layout("global").plan(batch, kept)).metrics()
    assert metrics["global_ratio"] == as_global["padding/ratio"]


@settings(max_examples=100, derandomize=True, deadline=None)
@given(batches(), st.integers(1, 200))
def test_computed_tokens_never_increase_from_global_padding_to_per_microbatch_to_packed_to_shared(
    batch, budget
):
    computed = [PaddingStats.from_plan(Planner(layout, budget).plan(batch)).computed for layout in LAYOUTS]
    assert computed == sorted(computed, reverse=True)


def distinct(lengths):
    return Batch.of([sequence([row + 1], [1] * (length - 1))] for row, length in enumerate(lengths))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_sequences_just_under_the_budget_get_a_microbatch_each(layout):
    assert len(Planner(layout, 8).plan(distinct([7] * 8)).passes[0]) == 8


def test_a_padded_microbatch_counts_rows_times_width_against_the_token_budget():
    batch = distinct([10, 2, 2, 2])
    assert members(Planner("per_microbatch", 20).plan(batch)) == [[0, 1], [2, 3]]
    assert members(Planner("packed", 20).plan(batch)) == [[0, 1, 2, 3]]


def test_fixed_size_microbatches_keep_the_batch_order_if_sorting_is_off():
    batch = distinct([2, 9, 3, 8])
    assert members(Planner("per_microbatch", size=2, sort=False).plan(batch)) == [[0, 1], [2, 3]]
    assert members(Planner("per_microbatch", size=2).plan(batch)) == [[1, 3], [2, 0]]


def test_samples_of_one_prompt_share_a_microbatch_if_they_fit_and_a_common_prefix_is_computed_once():
    shots = list(range(100, 150))
    batch = Batch.of(
        [sequence([*shots, *[group] * 10], [sample] * 5) for sample in range(4)] for group in range(3)
    )
    assert PaddingStats.from_plan(Planner("shared_prefix", 1000).plan(batch)).computed == 50 + 3 * (
        10 + 4 * 5
    )
    tight = Planner("shared_prefix", 100, across_passes=False).plan(batch)
    assert [{batch.groups[row] for row in rows} for rows in members(tight)] == [{0}, {1}, {2}]


@pytest.mark.parametrize(
    ("common", "own", "shares"),
    [(5, 200, False), (20, 200, True), (150, 1000, True), (3000, 300, True), (200, 13000, False)],
)
def test_on_a_gpu_a_prefix_is_shared_only_if_that_saves_more_than_copying_kv_costs(common, own, shares):
    batch = Batch.of([sequence([0] * common, [row + 1] * own)] for row in range(8))
    on_cpu, on_gpu = (Planner("shared_prefix", 10**6, sharing_costs=gpu).plan(batch) for gpu in (False, True))
    assert PaddingStats.from_plan(on_cpu).computed == common + 8 * own
    assert PaddingStats.from_plan(on_gpu).computed == (1 if shares else 8) * common + 8 * own


def test_on_a_gpu_each_microbatch_decides_whether_to_share_prefixes():
    header = [0] * 5
    groups = [[sequence([*header, *[1] * 95], [row] * 25) for row in range(4)]]
    groups += [[sequence(header, [2 + row] * 95)] for row in range(4)]
    plan = Planner("shared_prefix", 200, sharing_costs=True).plan(Batch.of(groups))
    assert [each.microbatch.layout for each in plan.passes[0]] == ["shared_prefix", "packed", "packed"]


@pytest.mark.parametrize(("ranks", "group_size"), [(8, 1), (64, 1), (8, 8), (64, 8)])
def test_ranks_are_balanced(ranks, group_size):
    rng = np.random.default_rng(0)
    prompts = [[group] * rng.integers(40, 120) for group in range(16 * ranks // group_size)]
    batch = Batch.of(
        [sequence(p, [i] * int(rng.lognormal(4.6, 0.4))) for i in range(group_size)] for p in prompts
    )
    padding = PaddingStats.from_plan(Planner("shared_prefix", 4096, ranks=ranks).plan(batch))
    assert 1 <= padding.metrics()["padding/imbalance"] < 1.05


def draw(rng, count):
    return rng.integers(0, 50_000, count).tolist()


def documents(length, reply, groups=4):
    rng = np.random.default_rng(0)
    prompts = [draw(rng, length) for _ in range(groups)]
    return Batch.of([sequence(prompt, draw(rng, reply)) for _ in range(8)] for prompt in prompts)


def agents():
    """Return episodes of ten turns, each with reasoning that the next turn does not see."""
    rng = np.random.default_rng(0)

    def turns(history):
        for _ in range(10):
            call = draw(rng, 40)
            yield history, draw(rng, 200) + call
            history = history + call + draw(rng, 100)

    system = draw(rng, 3000)
    tasks = [system + draw(rng, 100) for _ in range(4)]
    return Batch.of([episode(*turns(task)) for _ in range(8)] for task in tasks)


@pytest.mark.parametrize("on_gpu", [False, True])
@pytest.mark.parametrize("work", [lambda: documents(4000, 300), lambda: documents(16000, 500), agents])
def test_long_prompts_are_computed_once_at_any_token_budget(work, on_gpu):
    batch = work()
    for budget in (512, 4096, 16384):
        padding = PaddingStats.from_plan(Planner("shared_prefix", budget, sharing_costs=on_gpu).plan(batch))
        assert padding.distinct <= padding.computed <= 1.05 * padding.distinct
        assert padding.repeated <= padding.distinct
    assert PaddingStats.from_plan(Planner("shared_prefix", padding.distinct + 100).plan(batch)).repeated == 0


def agents_that_branch(same_calls, reasoning, groups=4):
    """Return episodes with a sub-agent and a summary. Those of a group start with the same `same_calls`."""
    rng = np.random.default_rng(0)
    system = draw(rng, 1000)

    def turns(group):
        common = np.random.default_rng([1, group])
        for call in range(12):
            source = common if call < same_calls else rng
            if call in (0, 6, 9):  # the last two conversations lack the task
                history = system + draw(source if call else common, 100)
            reply = draw(source, 40)
            yield history, draw(rng, reasoning) + reply
            history = history + reply + draw(source, 100)

    return Batch.of([episode(*turns(group)) for _ in range(8)] for group in range(groups))


@pytest.mark.parametrize(("same_calls", "reasoning"), [(0, 0), (6, 0), (11, 0), (6, 20), (12, 20), (12, 100)])
def test_what_the_episodes_of_a_group_share_on_any_branch_is_computed_once(same_calls, reasoning):
    batch = agents_that_branch(same_calls, reasoning)
    for budget, on_gpu in ((512, False), (2048, False), (4096, True), (16384, True)):
        padding = PaddingStats.from_plan(Planner("shared_prefix", budget, sharing_costs=on_gpu).plan(batch))
        assert padding.computed <= 1.05 * padding.distinct


def test_a_prefix_microbatch_runs_after_all_that_it_reads_even_for_an_episode_that_reads_fewer():
    def call(text, length, *reply):
        return [2] * 4 + [text] * length, list(reply)

    twice = episode(call(20, 14, 1, 1, 1), call(20, 7, 0, 0), call(20, 15, 1, 1))
    mixed = episode(call(30, 10, 1, 1), call(10, 5, 0, 1, 1), call(20, 9, 1, 0, 1))
    others = episode(call(10, 15, 0, 0, 1)), mixed, episode(call(30, 13, 1, 0, 0))
    batch = Batch.of([row] for row in (twice, twice, *others))
    passes = Planner("shared_prefix", 31).plan(batch).passes[0]
    assert len(simulate_passes(passes, batch)) == batch.response_lengths.sum()


def test_the_cache_of_what_episodes_share_does_not_grow_with_the_batch():
    passes = (
        Planner("shared_prefix", 4096, sharing_costs=True).plan(agents_that_branch(12, 100, 24)).passes[0]
    )
    changes = [p.microbatch.num_tokens * (1 - 2 * p.backward) for p in passes if p.microbatch.is_prefix]
    assert 2000 < np.cumsum(changes).max() < 8000 and sum(change for change in changes if change > 0) > 30000


def test_only_the_prompt_tokens_that_do_not_fit_in_one_microbatch_with_the_replies_run_twice():
    padding = PaddingStats.from_plan(Planner("shared_prefix", 4096).plan(documents(4000, 300)))
    assert (padding.computed, padding.repeated) == (4 * 6400, 4 * (6400 - 4096))
    assert padding.work_per_token == pytest.approx(1.12)


def test_on_several_ranks_a_prefix_common_to_all_sequences_gets_its_own_microbatch():
    rng = np.random.default_rng(0)
    system, document = draw(rng, 1500), draw(rng, 3000)
    prompts = [[*system, 1, *document]] * 20 + [[*system, 0], [*system, 2]] * 2
    batch = Batch.of([sequence(prompt + draw(rng, 20), draw(rng, 60))] for prompt in prompts)
    passes = Planner("shared_prefix", 2048, ranks=2).plan(batch).passes
    assert passes[1][0].microbatch.num_tokens == len(system) and len(passes[1]) == 6


def extending(rows, step, reply):
    """Return rows whose prompts each extend the one before. With `reply=0`, entire rows do."""
    rng = np.random.default_rng(0)
    text = draw(rng, (rows + 1) * step)
    return Batch.of(
        [sequence(text[:end], draw(rng, reply) or text[end : end + step])]
        for end in (step * (1 + rng.permutation(rows))).tolist()
    )


@pytest.mark.parametrize("budget", [64, 512, 1900])
@pytest.mark.parametrize("reply", [0, 4, 100])
def test_rows_that_are_prefixes_of_each_other_cost_at_most_one_extra_forward_and_fill_microbatches(
    reply, budget
):
    plan = Planner("shared_prefix", budget).plan(extending(500, 4, reply))
    padding = PaddingStats.from_plan(plan)
    assert padding.work_per_token <= 4 / 3 and padding.computed <= 1.02 * padding.distinct
    assert len(plan.scoring_passes[0]) <= 2 + 1.3 * padding.distinct / budget


@pytest.mark.parametrize("limits", [{}, {"across_passes": False}, {"ranks": 2}], ids=str)
def test_planning_is_not_quadratic_in_rows_that_are_prefixes_of_each_other(limits, monkeypatch):
    visits, walk = [], PrefixTrie.walk
    monkeypatch.setattr(
        PrefixTrie, "walk", lambda self, seq_ids: visits.extend(seq_ids) or walk(self, seq_ids)
    )
    Planner("shared_prefix", 64, **limits).plan(extending(500, 4, 4))
    assert 500 <= len(visits) < 50 * 500


@pytest.mark.parametrize(("header", "repeated"), [(6, 0), (100, 100)])
def test_a_prefix_is_cached_only_if_that_saves_work(header, repeated):
    batch = Batch.of([sequence([0] * header, [row + 1] * 200)] for row in range(8))
    assert PaddingStats.from_plan(Planner("shared_prefix", 512).plan(batch)).repeated == repeated


@pytest.mark.parametrize(("ranks", "most"), [(1, 2), (3, 3)])
def test_the_prefix_cache_grows_with_sequence_length_and_not_with_batch_size(ranks, most):
    for share in Planner("shared_prefix", 512, ranks=ranks).plan(documents(2000, 70, groups=30)).passes:
        changes = [
            each.microbatch.num_tokens * (1 - 2 * each.backward)
            for each in share
            if each.microbatch.is_prefix
        ]
        assert 2000 <= np.cumsum(changes).max() <= most * 2000


def test_ranks_fill_their_prefix_caches_at_the_same_time():
    rng = np.random.default_rng(0)
    batch = Batch.of([sequence([0], draw(rng, rng.integers(500, 4000)))] for _ in range(64))
    passes = Planner("shared_prefix", 512, ranks=8).plan(batch).passes
    busiest = max(sum(not each.backward and each.microbatch.is_prefix for each in share) for share in passes)
    assert sum(not each.backward for each in passes[0]) < 1.5 * busiest


def questions(count):
    """Return eight questions on each of `count` documents, as separate rows in random order."""
    rng = np.random.default_rng(0)
    texts = [draw(rng, 4000) for _ in range(count)]
    return Batch.of([sequence(texts[n % count], draw(rng, 100))] for n in rng.permutation(8 * count))


def test_questions_on_one_document_stay_on_one_rank():
    padding = PaddingStats.from_plan(Planner("shared_prefix", 4096, ranks=8).plan(questions(8)))
    assert padding.computed == padding.distinct


def test_no_prefix_stays_cached_from_one_row_to_the_next_if_sorting_is_off():
    passes = Planner("shared_prefix", 4096, sort=False).plan(questions(3)).passes[0]
    assert [each.backward for each in passes] == [False, True, True] * 24


def test_planning_imports_no_torch():
    program = "import sys, padless.layout.padding_stats; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", program], check=True)
