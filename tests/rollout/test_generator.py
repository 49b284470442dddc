import math
from dataclasses import replace
from functools import partial

import pytest
import torch

from padless.rollout import Rollout, resample
from padless.rollout.local.choice import PLAIN_DECODERS, DecoderChoice
from padless.rollout.local.sampling import draw, row_key
from padless.selftest import oracle
from tests.building import Letters, examples_of, generator
from tests.tiny import ARCHITECTURES, tiny_model

START = list(range(30, 38))
PROMPTS = [[*START, 5, 6, 7], [9], [*START, 8], [3, 4, 3, 4], [*START, 5, 6, 7]]
EXAMPLES = examples_of(PROMPTS)


def ids_of(rollout):
    return [[sample.completion.ids for sample in group] for group in rollout.groups]


@pytest.mark.parametrize("name", [*ARCHITECTURES, "mamba"])
def test_tokens_are_drawn_from_the_distribution_that_the_stock_model_gives(name):
    model = tiny_model(name)
    source = generator(model, cache_gib=1e-4)
    assert source.decoder.name.startswith("plain" if name in ("alibi", "convolutional", "mamba") else "fast")
    rollout = source.generate(EXAMPLES, (0,))
    expected = rollout.batch.column(oracle.logprobs(model, s, 0.8).tolist() for s in rollout.batch.sequences)
    torch.testing.assert_close(rollout.logprobs, expected, atol=2e-4, rtol=0)


def test_tokens_depend_on_the_key_and_never_on_batching():
    source = generator(tiny_model())
    expected = ids_of(source.generate(EXAMPLES, (0,)))
    assert len({len(ids) for group in expected for ids in group}) > 5
    assert expected[0] != expected[4], "two examples with one prompt draw apart"
    assert ids_of(source.generate(EXAMPLES, (1,))) != expected

    assert ids_of(source.generate(EXAMPLES[::-1], (0,))) == expected[::-1]
    assert ids_of(source.generate(EXAMPLES[2:3], (0,), samples=2)) == [expected[2][:2]]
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
        assert ids_of(replace(source, decoder=DecoderChoice("", make)).generate(EXAMPLES, (0,))) == expected


@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU decodes in bursts of fixed shapes")
def test_a_common_start_is_prefilled_once_and_finished_rows_stop_costing():
    source, fed = generator(tiny_model()), []
    embeddings = source.weights.module.model.get_input_embeddings()
    embeddings.register_forward_pre_hook(lambda _, args: fed.append(args[0].numel()))
    rollout = source.generate(EXAMPLES, (0,))
    assert fed[0] == len(START) + 2 + 3  # each prompt's last token is fed by its rows
    assert sum(fed[1:]) == rollout.batch.response_lengths.sum()


def test_a_checkpoints_top_k_is_ignored():
    model = tiny_model(vocab_size=200, initializer_range=1e-6)
    model.generation_config.top_k = 1
    rollout = generator(model, Letters(frozenset()), group_size=20).generate(EXAMPLES, (0,))
    assert len({token for sample in rollout.samples for token in sample.completion.ids}) >= 198
    assert rollout.samples[0].entropy / 20 == pytest.approx(math.log(200), abs=1e-3)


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
    rollout = generator(model, Letters(frozenset([0]))).generate(EXAMPLES[:1], (), samples=1, temperature=0)
    expected = model.generate(torch.tensor(PROMPTS[:1]), max_new_tokens=20, do_sample=False)
    assert ids_of(rollout) == [[expected[0, len(PROMPTS[0]) :].tolist()]]


def test_a_terminator_ends_the_ids_and_is_not_in_the_text():
    letters = Letters()
    rollout = generator(tiny_model(), stop=["abc", "ee"], group_size=16).generate(EXAMPLES, (0,))
    endings = set()
    for completion, *_ in rollout.samples:
        *body, last = completion.ids
        whole = letters.decode(completion.ids)
        assert not letters.stop_ids & set(body)
        assert "abc" not in whole[:-1] and "ee" not in whole[:-1]
        ending = (
            "eos" if last in letters.stop_ids else next((s for s in ("abc", "ee") if whole.endswith(s)), "")
        )
        assert completion.text == (whole[:-1] if ending == "eos" else whole.removesuffix(ending))
        assert completion.truncated == (not ending)
        endings.add(ending)
    assert endings == {"eos", "abc", "ee", ""}


def test_resampling_replaces_equal_groups_and_is_bounded():
    def fresh(draws):
        names, rewards = draws.pop(0)
        return Rollout(names), torch.tensor(rewards)

    first = Rollout(["a", "b", "c"]), torch.tensor([[1.0, 1], [0, 1], [0, 0]])
    draws = [(["d", "e"], [[0.0, 0], [2, 3]]), (["f", "g"], [[4.0, 5], [6, 7]]), None]
    rollout, rewards = resample(*first, partial(fresh, draws), rounds=5)
    assert (rollout.groups, rewards.tolist(), draws) == (["e", "b", "f"], [[2, 3], [0, 1], [4, 5]], [None])

    hopeless = [(["x"], [[0.0, 0]])] * 3
    assert resample(*first, partial(fresh, hopeless), rounds=2)[0].groups == ["a", "b", "c"]
    assert len(hopeless) == 1
