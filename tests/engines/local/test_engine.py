"""The local engine: what it samples, and how much it computes to do so."""

import math
import weakref
from dataclasses import replace
from functools import partial
from itertools import product

import pytest
import torch

from padless.config import RolloutConfig
from padless.engines.interface import Workload, derive_seed
from padless.engines.local import fast_decoder, prefill, reordered_weights, scheduler
from padless.engines.local.sampling import sample_tokens
from padless.engines.local.select_decoder import FAST, PLAIN_DECODERS, DecoderChoice
from padless.errors import Diverged
from padless.kernels.cpu import matmul
from padless.selftest import oracle
from padless.selftest.models import build_requests, request_to_sequence, run_requests
from tests.building import Letters, engine
from tests.tiny import ARCHITECTURES, tiny_model
from tests.turns import play

START = list(range(30, 38))
PROMPTS = [[*START, 5, 6, 7], [9], [*START, 8], [3, 4, 3, 4], [*START, 5, 6, 7]]
ENDLESS = Letters(frozenset())
ONE_TOKEN_A_STEP = pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU decodes in padded bursts")


def variants(local_engine, budgets):
    """Yield the fast decoder with small blocks, for each budget, with and without a CUDA graph's padding."""
    for budget, capture in product(budgets, (None, lambda step, *_: step)):
        make = partial(local_engine.decoder.make, budget=budget, capture=capture, block_size=4)
        yield DecoderChoice("", lambda policy, load, _, make=make: make(policy, load))


def positions_fed(local_engine):
    fed, embeddings = [], local_engine.weights.module.model.get_input_embeddings()
    embeddings.register_forward_pre_hook(lambda _, args: fed.append(args[0].numel()))
    return fed


def output_ids(requests):
    return [request.ids for request in requests]


def sampled(local_engine, samples=4):
    return run_requests(local_engine, build_requests(PROMPTS, samples, 20, 0.8))


def assert_matches_oracle(model, requests):
    for request in requests:
        expected = oracle.logprobs(model, request_to_sequence(request), request.temperature or 1.0)
        torch.testing.assert_close(torch.tensor(request.logprobs), expected.float(), atol=2e-4, rtol=0)


@pytest.mark.parametrize("name", [*ARCHITECTURES, "mamba"])
def test_sampled_logprobs_match_the_unmodified_model(name):
    model = tiny_model(name)
    local_engine = engine(model, cache_gib=1e-4)
    assert local_engine.decoder.name.startswith("plain" if name in ("alibi", "mamba") else "fast")
    assert_matches_oracle(model, sampled(local_engine))


def test_tokens_depend_on_the_seed_and_never_on_batching():
    local_engine = engine(tiny_model())
    expected = output_ids(sampled(local_engine))
    assert len(set(map(len, expected))) > 5
    assert output_ids(run_requests(local_engine, build_requests(PROMPTS, 4, 20, 0.8)[::-1])) == expected[::-1]
    for decoder in [*variants(local_engine, budgets=(1, 40_000, 1e9)), *PLAIN_DECODERS]:
        assert output_ids(sampled(replace(local_engine, decoder=decoder))) == expected


@pytest.mark.parametrize("name", ["llama", "capped", "alibi"])
def test_requests_added_late_sample_the_same_tokens_as_when_run_alone(name, monkeypatch):
    monkeypatch.setattr(scheduler, "HEADROOM", 0)  # so that a small cache has to preempt
    model = tiny_model(name)
    local_engine = engine(model)
    requests = play(local_engine)
    assert_matches_oracle(model, requests)
    assert {request.ended for request in requests} == {False, True}
    for request in requests[::4]:
        (alone,) = run_requests(
            local_engine, [replace(request, ids=[], logprobs=[], entropy=0.0, ended=False)]
        )
        assert alone.ids == request.ids and alone.entropy == pytest.approx(request.entropy, abs=1e-3)
    if local_engine.decoder.name != FAST:
        return
    for decoder in variants(local_engine, budgets=(1, 30_000)):
        again = play(replace(local_engine, decoder=decoder))
        assert output_ids(again) == output_ids(requests)
        assert_matches_oracle(model, again[::3])


@ONE_TOKEN_A_STEP
def test_a_shared_prefix_is_prefilled_once_and_finished_rows_are_not_decoded():
    local_engine = engine(tiny_model())
    fed = positions_fed(local_engine)
    lengths = list(map(len, output_ids(sampled(local_engine))))
    assert sum(fed) == len(START) + 2 + 3 + sum(lengths)  # each prompt's last token is fed by its rows
    assert len(fed) == max(lengths), "a short prefill takes no pass of its own"


@ONE_TOKEN_A_STEP
def test_a_later_turn_prefills_only_its_new_tokens():
    local_engine = engine(tiny_model(), ENDLESS)
    fed, system = positions_fed(local_engine), list(range(100, 170))

    def cost(prompt):
        (request,) = build_requests([prompt], 1, 10)
        fed.clear()
        local_engine.add_request(request)
        while local_engine.has_unfinished_requests:
            local_engine.step()
        return prompt + request.ids, sum(fed) - 9  # all but the last of its own tokens are fed

    with local_engine.session(Workload(2, 200)):
        first, positions = cost([*system, 1, 2, 3])
        assert positions == 73
        assert cost([*system, 4, 5, 6])[1] == 3
        second, positions = cost([*first, 7, 8, 9, 10])
        assert positions == 1 + 4
        assert cost([*second[:-6], 11, 12])[1] == 2, "the template rewrote the end of the history"
    with local_engine.session(Workload(2, 200)):
        assert cost([*system, 1, 2, 3])[1] == 73, "the weights may have changed"


def test_long_prompts_are_prefilled_correctly_over_several_forward_passes(monkeypatch):
    monkeypatch.setattr(prefill, "PASS_TOKENS", 8)
    monkeypatch.setattr(fast_decoder, "MERGED_TOKENS", 2)
    model = tiny_model("windowed")
    assert_matches_oracle(model, play(engine(model)))


def test_kv_blocks_are_allocated_on_demand_and_few_requests_get_a_small_kv_cache():
    local_engine = engine(tiny_model(), cache_gib=2e-3)  # 8,388 tokens: twice the limit
    with local_engine.session(Workload(20, 4096)):
        for request in build_requests(PROMPTS, 4, 4000):
            local_engine.add_request(request)
        finished = local_engine.step()
        decoder = local_engine._decoders.decoder
        assert len(finished) + len(decoder.scheduler.running) == 20
        assert len(decoder.scheduler.block_manager.blocks) == 20  # the others are untouched
    with (local_engine := replace(local_engine, cfg=RolloutConfig())).session(Workload(2, 30)):
        local_engine.add_request(*build_requests(PROMPTS[:1], 1, 10))
        local_engine.step()
        assert local_engine._decoders.decoder.kv_cache.nbytes < 2**19


def test_logits_that_are_not_finite_stop_a_rollout_and_its_cache_is_freed():
    local_engine = engine(tiny_model(), ENDLESS)
    with local_engine.session(Workload(1, 99)):
        local_engine.add_request(*build_requests(PROMPTS[:1], 1, 50))
        local_engine.step()
        assert not torch.is_inference_mode_enabled()
        cache = weakref.ref(local_engine._decoders.decoder.kv_cache)
        local_engine.weights.module.model.model.norm.weight.data.fill_(torch.nan)
        with pytest.raises(Diverged):
            local_engine.step()
    assert not local_engine.has_unfinished_requests and cache() is None


@ONE_TOKEN_A_STEP
@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch has no oneDNN")
def test_onednn_weight_copies_are_rebuilt_for_each_rollout_within_the_memory_budget(monkeypatch):
    monkeypatch.setattr(matmul, "onednn_is_chosen", lambda: True)
    monkeypatch.setattr(matmul, "SMALLEST_WEIGHT", 1)
    model = tiny_model("qwen2")
    local_engine = engine(model, ENDLESS)
    assert reordered_weights.is_exact()
    copied, copy = [], reordered_weights._reordered
    monkeypatch.setattr(
        reordered_weights, "_reordered", lambda *given: copied.append(given[0]) or copy(*given)
    )

    def copies(max_new_tokens=12):
        copied.clear()
        assert_matches_oracle(
            model, run_requests(local_engine, build_requests(PROMPTS[:2], 1, max_new_tokens))
        )
        return len(copied)

    assert copies() == 2 * 7 + 1
    for each in (model, local_engine.weights.module.model):
        each.model.layers[0].self_attn.v_proj.weight.data.neg_()
        each.model.layers[1].self_attn.v_proj.bias.data.add_(1)
        each.lm_head.requires_grad_(False)
    assert (copies(), copies(max_new_tokens=4)) == (2 * 7, 0)
    local_engine.cfg.cache_gib = 80 * 2**-20  # the blocks take 64 KiB
    assert copies() and sum(weight.nbytes for weight in copied) <= 2**14


def test_a_request_longer_than_the_sessions_max_length_is_refused():
    with (
        (local_engine := engine(tiny_model())).session(Workload(1, 20)),
        pytest.raises(ValueError, match="at most 20"),
    ):
        local_engine.add_request(*build_requests(PROMPTS[:1], 1, 10))


def test_top_k_in_the_models_generation_config_is_ignored():
    model = tiny_model(vocab_size=200, initializer_range=1e-6)
    model.generation_config.top_k = 1
    requests = sampled(engine(model, Letters(frozenset())), samples=20)
    assert len({token for request in requests for token in request.ids}) >= 198
    assert requests[0].entropy / 20 == pytest.approx(math.log(200), abs=1e-3)


def test_sampled_token_frequencies_match_the_probabilities_over_a_large_vocabulary():
    logits = torch.full((700,), -torch.inf)
    tokens, chances = [0, 255, 256, 300, 699], torch.tensor([0.1, 0.2, 0.05, 0.4, 0.25])
    logits[tokens] = 0.5 * chances.log()
    count = 10_000
    across_keys = torch.tensor([derive_seed(i) for i in range(count)]), torch.zeros(count, dtype=torch.long)
    across_positions = torch.full((count,), derive_seed(0)), torch.arange(count)
    for keys, positions in (across_keys, across_positions):
        drawn = sample_tokens(logits.expand(count, -1), torch.full((count,), 0.5), keys, positions)[
            :, 0
        ].long()
        torch.testing.assert_close(drawn.bincount(minlength=700)[tokens] / count, chances, atol=0.015, rtol=0)


def test_greedy_decoding_matches_transformers_generate():
    model = tiny_model()
    requests = run_requests(
        engine(model, Letters(frozenset([0]))), build_requests(PROMPTS[:1], 1, 20, temperature=0)
    )
    expected = model.generate(torch.tensor(PROMPTS[:1]), max_new_tokens=20, do_sample=False)
    assert output_ids(requests) == [expected[0, len(PROMPTS[0]) :].tolist()]
