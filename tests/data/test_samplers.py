"""The order in which the batch samplers draw examples."""

from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from padless.config import SamplerConfig
from padless.data.samplers import make_sampler
from padless.errors import UserError

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=60)
lengths = st.lists(st.integers(1, 40), min_size=1, max_size=120)
configs = st.one_of(
    st.builds(SamplerConfig, st.sampled_from(["sequential", "shuffled"]), st.integers(0, 2**40), st.none()),
    st.builds(SamplerConfig, st.just("bucketed"), st.integers(0, 2**40), st.none() | st.integers(1, 200)),
)


def epoch(sampler, number=0):
    return [sampler.batch(number * len(sampler) + position) for position in range(len(sampler))]


@seeded
@given(configs, lengths, st.integers(1, 20), st.integers(0, 3))
def test_each_example_comes_once_an_epoch_with_one_short_batch_at_most(config, lengths, size, number):
    batches = epoch(make_sampler(config, lengths, size), number)
    assert sorted(index for batch in batches for index in batch) == list(range(len(lengths)))
    assert [len(batch) for batch in batches if len(batch) != size] == list(
        filter(None, [len(lengths) % size])
    )


@seeded
@given(configs, lengths, st.integers(1, 20), st.lists(st.integers(0, 300), min_size=1, max_size=8))
def test_a_batch_does_not_depend_on_which_batches_were_requested_before(config, lengths, size, numbers):
    used = make_sampler(config, lengths, size)
    assert [used.batch(n) for n in numbers] == [make_sampler(config, lengths, size).batch(n) for n in numbers]


@seeded
@given(lengths, st.integers(1, 20), st.integers(0, 99))
def test_with_one_bucket_per_batch_no_two_batches_overlap_in_length(lengths, size, seed):
    batches = epoch(make_sampler(SamplerConfig("bucketed", seed, 1000), lengths, size))
    spans = sorted((min(lengths[i] for i in batch), max(lengths[i] for i in batch)) for batch in batches)
    assert all(high <= low for (_, high), (low, _) in pairwise(spans))


def test_sequential_is_file_order():
    assert epoch(make_sampler(SamplerConfig("sequential", 7), [5, 1, 9, 2, 3], 2), 1) == [[0, 1], [2, 3], [4]]


@pytest.mark.parametrize("name", ["shuffled", "bucketed"])
def test_another_seed_or_epoch_batches_examples_of_equal_length_differently(name):
    def groups(seed, number):
        return {
            frozenset(batch) for batch in epoch(make_sampler(SamplerConfig(name, seed), [3] * 64, 8), number)
        }

    assert groups(0, 0) != groups(0, 1) != groups(1, 0) != groups(0, 0)


def test_bucketing_removes_nearly_all_padding_and_shuffles_the_batches():
    lengths = np.random.default_rng(0).gamma(9, 20, 2000).astype(int)
    sequential, bucketed = (
        epoch(make_sampler(SamplerConfig(n), lengths, 16)) for n in ("sequential", "bucketed")
    )

    def padding(batches):
        return sum((lengths[batch].max() - lengths[batch]).sum() for batch in batches)

    assert padding(bucketed) < 0.05 * padding(sequential)
    assert abs(np.corrcoef(range(len(bucketed)), [lengths[batch].mean() for batch in bucketed])[0, 1]) < 0.3


@pytest.mark.parametrize(("count", "buckets"), [(3, "1 bucket"), (163, "40 buckets"), (5000, "128 buckets")])
def test_default_number_of_buckets(count, buckets):
    assert (
        str(make_sampler(SamplerConfig("bucketed", 42), [1] * count, 4)) == f"bucketed (seed 42, {buckets})"
    )


@pytest.mark.parametrize(("key", "value"), [("seed", -1), ("num_buckets", 0)])
def test_bad_settings_are_refused(key, value):
    with pytest.raises(UserError, match=f"sampler.{key} must be at least"):
        make_sampler(SamplerConfig("bucketed", **{key: value}), [1], 1)
