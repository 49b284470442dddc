"""`eval.top_k`, `eval.top_p` and `eval.max_new_tokens`."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from padless.config import DataConfig, EvalConfig, ModelConfig, RolloutConfig, RunConfig, validate
from padless.engines.interface import Request, SamplingFilter, derive_seed
from padless.engines.local.sampling import PLAIN_HEAD, Sampler
from padless.engines.local.select_decoder import PLAIN_DECODERS
from padless.errors import UserError
from padless.run.job import prepare_job
from padless.run.spec import RecipeSpec
from padless.selftest.models import build_requests, run_requests
from tests.building import engine
from tests.engines.vllm.trainer import connected
from tests.tiny import tiny_model

FILTERS = [
    SamplingFilter(5),
    SamplingFilter(0, 0.6),
    SamplingFilter(20, 0.5),
    SamplingFilter(0, 1e-9),
    SamplingFilter(10**6),
]


def warped(logits, temperature, sampling_filter):
    """Log-probs, as transformers' `generate` would sample from them."""
    warpers = [TemperatureLogitsWarper(temperature), TopKLogitsWarper(sampling_filter.top_k or 10**6)]
    for warper in (*warpers, TopPLogitsWarper(sampling_filter.top_p)):
        logits = warper(None, logits)
    return logits.log_softmax(-1)


def assert_drawn_from_warped(model, prompt, ids, logprobs, temperature, sampling_filter):
    with torch.no_grad():
        logits = model(torch.tensor([[*prompt, *ids]])).logits[0, len(prompt) - 1 : -1]
    expected = warped(logits, temperature, sampling_filter)[range(len(ids)), ids]
    np.testing.assert_allclose(logprobs, expected, atol=1e-4)


@pytest.mark.parametrize("sampling_filter", FILTERS, ids=str)
def test_top_k_and_top_p_match_transformers_warpers(sampling_filter):
    logits, count = 2 * torch.randn(1, 300, generator=torch.Generator().manual_seed(0)), 4000
    requests = [Request(np.ones(1), derive_seed(n), 1, 0.7, sampling_filter) for n in range(count)]
    sampler, settings = Sampler.for_requests(requests)
    tokens, logprobs, entropies = (
        sampler(logits.expand(count, -1), PLAIN_HEAD, torch.tensor(settings)).float().T
    )
    tokens, expected = tokens.long(), warped(logits, 0.7, sampling_filter)[0]
    torch.testing.assert_close(logprobs, expected[tokens])
    torch.testing.assert_close(tokens.bincount(minlength=300) / count, expected.exp(), atol=0.025, rtol=0)
    torch.testing.assert_close(entropies[0], torch.distributions.Categorical(logits=expected).entropy())


def test_fast_and_plain_decoding_both_apply_each_requests_top_k_and_top_p():
    fast = engine(model := tiny_model())
    for local_engine in (fast, replace(fast, decoder=PLAIN_DECODERS[0])):
        requests = build_requests([[5, 6, 7], [9]], 2, 6, temperature=0.7)
        for request, sampling_filter in zip(requests, [*FILTERS[:3], SamplingFilter()]):
            request.sampling_filter = sampling_filter
        for finished in run_requests(local_engine, requests):
            assert_drawn_from_warped(
                model, finished.prompt, finished.ids, finished.logprobs, 0.7, finished.sampling_filter
            )


def test_a_vllm_server_applies_top_k_and_top_p(stand_in, model_folder, tmp_path):
    with connected(stand_in.url, model_folder, tmp_path) as client:
        client.generator.sampling_filter = FILTERS[2]
        model = client.policy.weights.module.model
        episodes = client.generate(temperature=0.7).episodes
    model.set_attn_implementation("eager")
    for episode in episodes:
        assert_drawn_from_warped(model, *episode.completion.turns[0], episode.logprobs, 0.7, FILTERS[2])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"top_p": 0.9}, "eval.top_p needs eval.temperature above 0"),
        ({"top_k": 4}, "eval.top_k needs eval.temperature above 0"),
        ({"top_p": 90, "temperature": 1}, "at most 1"),
    ],
)
def test_an_eval_sampling_setting_that_would_have_no_effect_is_refused(settings, message):
    with pytest.raises(UserError, match=message):
        validate(EvalConfig(**settings), "eval.")


def test_a_larger_eval_max_new_tokens_drops_no_rows_and_must_fit_the_context(model_folder):
    def prepare(length):
        cfg = RunConfig(
            model=ModelConfig(str(model_folder)),
            data=DataConfig(size=20, max_length=300, max_dropped=1),
            rollout=RolloutConfig(max_new_tokens=10),
            eval=EvalConfig(max_new_tokens=length),
        )
        return prepare_job(cfg, RecipeSpec("prompts"))

    plain, longer = prepare(None), prepare(1000)
    prompt = plain.data.eval.lengths.max()
    assert len(plain.data.train.dropped_lengths) and longer.data.fingerprint == plain.data.fingerprint
    assert longer.data.eval.fingerprint == plain.data.eval.fingerprint
    assert longer.longest_train_sequence == plain.longest_train_sequence
    assert (longer.longest_sequence, longer.max_length) == (prompt + 1000, 1290)
    with pytest.raises(
        UserError, match=f"context of 4,096 tokens. Lower eval.max_new_tokens to {4096 - prompt}"
    ):
        prepare(4000)
