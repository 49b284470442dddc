"""Generation under CUDA graphs."""

import gc

import numpy as np
import pytest
import torch

from padless.batch import Batch
from padless.rollout.local import cache
from padless.rollout.local.choice import FAST, FLASH, GRAPHS
from padless.rollout.local.fast import GPU_BURST
from padless.selftest import oracle
from padless.selftest.sampling import complete, requests_for, sequence_of
from tests.building import Letters, engine, engine_and_checks, learner
from tests.pretend_gpu.cache_reads import CacheReads
from tests.pretend_gpu.graphs import Graph
from tests.tiny import tiny_model

BF16, FP32 = torch.bfloat16, torch.float32
PROMPTS = [np.random.default_rng(0).integers(1, 300, n) for n in (40, 1, 25, 33, 2)]
ENDLESS = Letters(frozenset())


def sampled(source, max_new_tokens=20):
    requests = complete(source, requests_for(PROMPTS, 4, max_new_tokens))
    batch = Batch.of([sequence_of(request)] for request in requests)
    return batch.column(request.logprobs for request in requests), batch


def gap(logprobs, model, batch):
    """The mean distance of `[N, R]` log-probs from the oracle's in fp32."""
    expected = batch.column(oracle.logprobs(model, member).tolist() for member in batch.sequences)
    return float((logprobs - expected)[batch.response_mask].abs().mean())


@pytest.mark.parametrize(
    ("name", "dtype", "kernels"),
    [
        ("qwen3", BF16, (FLASH, GRAPHS)),
        ("gpt2", BF16, (FLASH, GRAPHS)),
        ("windowed", BF16, (GRAPHS,)),
        ("capped", BF16, (GRAPHS,)),
        ("llama", FP32, (GRAPHS,)),
    ],
)
def test_replayed_steps_are_as_near_the_oracle_as_training_is(name, dtype, kernels, gpu):
    model = tiny_model(name)
    source = engine(model, Letters(frozenset(range(9))), dtype)
    assert (source.decoder.name, source.decoder.kernels) == (FAST, kernels)
    trainer = learner(model, dtype=dtype)
    for cache_gib in (None, 4e-5):  # room for all rows, and for a few at a time
        source.cfg.cache_gib = cache_gib
        gpu.calls.clear()
        logprobs, batch = sampled(source)
        assert gpu.calls["replay"] >= batch.width > gpu.calls["capture"] / 4
        trained = trainer.score(batch)
        assert gap(logprobs, model, batch) < 1.2 * gap(trained, model, batch) + 1e-6


def with_large_scores():
    """As in Qwen2, biases give every query and key one large feature, here the one that RoPE turns least."""
    rope = {"rope_type": "default", "rope_theta": 1e12}
    model = tiny_model("qwen2", hidden_size=64, initializer_range=0.12, rope_parameters=rope)
    for block in model.model.layers:
        for projection in (block.self_attn.q_proj, block.self_attn.k_proj):
            projection.bias.data[15::16], projection.weight.data[15::16] = 128, 0  # scores near 4,096
    return model


@pytest.mark.parametrize("where", ["cpu", "flash", "products"])
def test_scores_in_the_thousands_cost_the_decoder_no_more_than_the_trainer(where, request):
    if where != "cpu":
        request.getfixturevalue("gpu")
    model = with_large_scores()
    source = engine(model, ENDLESS, BF16)
    assert source.decoder.name == FAST and (FLASH in source.decoder.kernels) == (where != "cpu")
    if where == "products":
        source.decoder = source.decoder.using("", flash=False)
    logprobs, batch = sampled(source)
    trained = learner(model, dtype=BF16).score(batch)
    assert gap(logprobs, model, batch) < 1.2 * gap(trained, model, batch) < 0.05


@pytest.mark.parametrize("dtype", [BF16, FP32])
def test_the_host_waits_a_few_times_a_burst_and_never_inside_one(dtype, gpu):
    syncs = []
    for bursts in (2, 6):
        source = engine(tiny_model(), ENDLESS, dtype)
        gpu.syncs.clear()
        sampled(source, bursts * GPU_BURST)
        syncs.append(gpu.syncs.total())
    assert syncs[1] - syncs[0] == 4 * 2  # the rows' state goes in, and their tokens come out

    source.vocabulary = Letters(frozenset(range(4)))  # rows and prompts now move in the cache too
    gpu.syncs.clear()
    sampled(source, 6 * GPU_BURST)
    assert syncs[1] < gpu.syncs.total() <= syncs[1] + 6 * 3


@pytest.mark.parametrize("limit", [512, 16384])
@pytest.mark.parametrize(("dtype", "most"), [(BF16, 1.1), (FP32, 2)])
def test_a_step_reads_at_most_twice_what_is_filled(limit, dtype, most, gpu):
    model, reads = tiny_model(num_hidden_layers=1, max_position_embeddings=2**15), CacheReads()
    source = engine(model, Letters(frozenset(range(12))), dtype)
    complete(reads.watching(source), requests_for(([7] * n for n in (200, 160, 150, 120)), 4, limit, 0.8))
    ratios = [read / filled for read, filled in reads.steps]
    assert len(ratios) > 2 * GPU_BURST and min(ratios) >= 1 and max(ratios) <= most


def test_a_bug_in_the_fast_decoder_gives_the_plain_one_and_the_reason(gpu, monkeypatch):
    monkeypatch.setattr(cache.DecodeAttention, "_mask", lambda *_: torch.zeros(1))  # on the wrong device
    source, checks = engine_and_checks(tiny_model(), dtype=BF16)
    assert source.decoder.name == "plain decoder"
    assert "same device" in checks.refused[FAST]


def test_flash_decoding_that_reads_unfilled_keys_is_refused(gpu, monkeypatch):
    offsets = cache._offsets
    monkeypatch.setattr(cache, "_offsets", lambda filled, *rest: offsets(filled + 1, *rest))
    source, checks = engine_and_checks(tiny_model(), dtype=BF16)
    assert source.decoder.kernels == (GRAPHS,)
    assert "off the formula's" in checks.refused[FLASH]


def test_a_model_that_waits_for_the_host_decodes_without_graphs(gpu):
    model = tiny_model(rope_parameters={"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0})
    source, checks = engine_and_checks(model, dtype=BF16)
    assert source.decoder.kernels == (FLASH,) and not gpu.calls["capture"]
    assert "synchronizing" in checks.refused[GRAPHS]
    logprobs, batch = sampled(source)
    assert gap(logprobs, model, batch) < 0.05


def test_a_replay_that_misses_its_new_input_is_refused(gpu, monkeypatch):
    monkeypatch.setattr("padless.rollout.local.checks.record", lambda step, state: lambda _: step(state))
    _, checks = engine_and_checks(tiny_model(), dtype=BF16)
    assert checks.refused[GRAPHS] == "a replay differs from the step that it recorded"


def test_the_checks_graph_is_gone_before_a_rollout_captures_its_own(gpu):
    gc.collect()
    gc.disable()
    try:
        assert GRAPHS in engine(tiny_model(), dtype=BF16).decoder.kernels
        assert not [each for each in gc.get_objects() if type(each) is Graph]
    finally:
        gc.enable()


def test_a_mixture_of_experts_decodes_without_graphs(gpu):
    model = tiny_model("mixtral", num_local_experts=4, num_experts_per_tok=2)
    source, checks = engine_and_checks(model)
    assert source.decoder.name == FAST and "expert" in checks.refused[GRAPHS]
    logprobs, batch = sampled(source)
    assert gap(logprobs, model, batch) < 1e-5
