import math
from dataclasses import replace

import pytest
import torch

from padless.rollout.local.choice import PLAIN_DECODERS, DecoderChoice
from padless.rollout.local.sampling import draw, row_key
from padless.selftest import oracle
from padless.selftest.sampling import complete, requests_for, sequence_of
from tests.building import Letters, engine
from tests.tiny import ARCHITECTURES, tiny_model

START = list(range(30, 38))
PROMPTS = [[*START, 5, 6, 7], [9], [*START, 8], [3, 4, 3, 4], [*START, 5, 6, 7]]


def ids_of(requests):
    return [request.ids for request in requests]


def sampled(source, samples=4):
    return complete(source, requests_for(PROMPTS, samples, 20, 0.8))


def assert_as_the_oracle(model, requests):
    for request in requests:
        expected = oracle.logprobs(model, sequence_of(request), request.temperature or 1.0)
        torch.testing.assert_close(torch.tensor(request.logprobs), expected.float(), atol=2e-4, rtol=0)


@pytest.mark.parametrize("name", [*ARCHITECTURES, "mamba"])
def test_tokens_are_drawn_from_the_distribution_that_the_stock_model_gives(name):
    model = tiny_model(name)
    source = engine(model, cache_gib=1e-4)
    assert source.decoder.name.startswith("plain" if name in ("alibi", "convolutional", "mamba") else "fast")
    assert_as_the_oracle(model, sampled(source))


def test_tokens_depend_on_the_key_and_never_on_batching():
    source = engine(tiny_model())
    expected = ids_of(sampled(source))
    assert len(set(map(len, expected))) > 5
    fast = source.decoder.make
    decoders = [
        *(
            lambda policy, work, limit, _, b=budget, r=record: fast(policy, work, limit, b, record=r)
            for budget in (1, 40_000, 90_000, 1e9)
            for record in (None, lambda step, _: step)  # the padded shapes of a graph, without one
        ),
        *(choice.make for choice in PLAIN_DECODERS),
    ]
    for make in decoders:
        assert ids_of(sampled(replace(source, decoder=DecoderChoice("", make)))) == expected


@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU decodes in bursts of fixed shapes")
def test_a_common_start_is_prefilled_once_and_finished_rows_stop_costing():
    source, fed = engine(tiny_model()), []
    embeddings = source.weights.module.model.get_input_embeddings()
    embeddings.register_forward_pre_hook(lambda _, args: fed.append(args[0].numel()))
    requests = sampled(source)
    assert fed[0] == len(START) + 2 + 3  # each prompt's last token is fed by its rows
    assert sum(fed[1:]) == sum(map(len, ids_of(requests)))


def test_a_checkpoints_top_k_is_ignored():
    model = tiny_model(vocab_size=200, initializer_range=1e-6)
    model.generation_config.top_k = 1
    requests = sampled(engine(model, Letters(frozenset())), samples=20)
    assert len({token for request in requests for token in request.ids}) >= 198
    assert requests[0].entropy / 20 == pytest.approx(math.log(200), abs=1e-3)


def test_draws_follow_the_probabilities_across_blocks():
    logits = torch.full((700,), -torch.inf)
    tokens, chances = [0, 255, 256, 300, 699], torch.tensor([0.1, 0.2, 0.05, 0.4, 0.25])
    logits[tokens] = 0.5 * chances.log()
    count = 10_000
    across_keys = torch.tensor([row_key(i) for i in range(count)]), torch.zeros(count, dtype=torch.long)
    across_positions = torch.full((count,), row_key(0)), torch.arange(count)
    for keys, positions in (across_keys, across_positions):
        drawn, _, _ = draw(logits.expand(count, -1), 0.5, keys, positions)
        torch.testing.assert_close(drawn.bincount(minlength=700)[tokens] / count, chances, atol=0.015, rtol=0)


def test_greedy_decoding_equals_generate():
    model = tiny_model()
    requests = complete(
        engine(model, Letters(frozenset([0]))), requests_for(PROMPTS[:1], 1, 20, temperature=0)
    )
    expected = model.generate(torch.tensor(PROMPTS[:1]), max_new_tokens=20, do_sample=False)
    assert ids_of(requests) == [expected[0, len(PROMPTS[0]) :].tolist()]
