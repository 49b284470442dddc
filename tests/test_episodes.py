"""An episode's loss and gradient are those of its turns scored one at a time, however it is laid out."""

from functools import cache, partial

import numpy as np
import pytest
import torch

from padless.batch import Batch
from padless.config import PolicyLossConfig
from padless.layout.inputs import Layout
from padless.layout.microbatch import LAYOUTS
from padless.losses import gae, policy_loss, token_rewards, token_weights, value_loss
from padless.model.heads import Critic
from padless.selftest import oracle
from tests.building import CUTS, assert_matches, episode, gradients_of, learner_of, sequence
from tests.once import differentiated
from tests.test_learner import llama, nudged, stock
from tests.tiny import tiny_model

HISTORIES = ("kept", "rewritten", "rewritten once")
ADVANTAGES = torch.tensor([1.0, -0.5, 0.0, -0.8, 0.6, 0.3])
CLIPS = (0.02, 0.03)


@cache
def dialogues(history):
    """Return two groups of three episodes, as (prompt, reply) pairs. A rewrite keeps only a last token."""
    rng = np.random.default_rng(0)

    def draw(least, most):
        return rng.integers(1, 300, rng.integers(least, most + 1)).tolist()

    def turns(prompt, count):
        for turn in range(count):
            yield prompt, (reply := draw(2, 5))
            drops = history == "rewritten" or (history == "rewritten once" and turn == 1)
            prompt = prompt + (reply[-1:] if drops else reply) + draw(0, 4)

    system = draw(6, 6)
    tasks = [(system + draw(3, 3), (4, 1, 3)), (system + draw(1, 1), (2, 3, 4))]
    return [[list(turns(task, count)) for count in counts] for task, counts in tasks]


def batch_of(history):
    return Batch.of([episode(*turns) for turns in group] for group in dialogues(history))


def turn_by_turn(score, history):
    return [
        torch.cat([score(sequence(*turn)) for turn in turns])
        for group in dialogues(history)
        for turns in group
    ]


@cache
def logprobs(model, history):
    return turn_by_turn(partial(oracle.logprobs, model), history)


def test_turns_are_merged_into_one_sequence_unless_the_history_is_rewritten():
    sizes = [batch_of(history).sizes for history in HISTORIES]
    assert sizes == [(1,) * 6, (4, 1, 3, 2, 3, 4), (2, 1, 2, 1, 2, 2)]


@cache
def policy_oracle(history):
    model = stock()
    new = logprobs(model, history)
    old, reference = ([row.detach() for row in logprobs(nudged(seed), history)] for seed in (1, 2))
    per_token = [torch.linspace(-1, 1, len(row)) + a for row, a in zip(new, ADVANTAGES)]
    tokens, summed = sum(map(len, new)), oracle.token_sum(new, old, ADVANTAGES, *CLIPS)
    cases = {
        "grpo": ({"beta": 0.3}, oracle.grpo(new, old, reference, ADVANTAGES, *CLIPS, 0.3)),
        "gspo": ({"ratio": "sequence"}, oracle.gspo(new, old, ADVANTAGES, *CLIPS)),
        "dr_grpo": ({"reduction": "constant_length"}, summed / (6 * 50)),
        "dapo": ({"reduction": "token_mean"}, summed / tokens),
        "ppo": ({"reduction": "token_mean"}, oracle.token_sum(new, old, per_token, *CLIPS) / tokens),
    }
    cases = {case: (keys, differentiated(loss, model.parameters())) for case, (keys, loss) in cases.items()}
    return new, old, reference, per_token, cases


@pytest.mark.parametrize("history", HISTORIES)
@pytest.mark.parametrize(("layout", "plan"), CUTS)
def test_every_policy_loss_matches_the_reference_implementation(history, layout, plan):
    model, batch = stock(), batch_of(history)
    new, old, reference, per_token, cases = policy_oracle(history)
    policy, scored = llama(model, layout, plan), llama(nudged(1), layout, plan).score(batch)
    torch.testing.assert_close(scored, batch.column(old), atol=1e-4, rtol=0)
    clipped = set()
    # The three sums over tokens take turns, so that each meets every cut and every history.
    token_sum = ("dr_grpo", "dapo", "ppo")[(HISTORIES.index(history) + CUTS.index((layout, plan))) % 3]
    for case in ("grpo", "gspo", token_sum):
        settings, expected = cases[case]
        cfg = PolicyLossConfig(clip_low=CLIPS[0], clip_high=CLIPS[1], **settings)
        update, gradients = gradients_of(
            policy,
            batch,
            partial(policy_loss, cfg=cfg),
            skip=ADVANTAGES == 0 if case == "dapo" else None,
            weights=token_weights(batch.loss_mask, cfg.reduction, length=50),
            advantages=batch.column(per_token) if case == "ppo" else ADVANTAGES,
            old=scored,
            reference=batch.column(reference) if cfg.beta else None,
        )
        assert_matches(update, gradients, expected, dict(model.named_parameters()))
        clipped.add(0 < update.metrics["clip_fraction"] < 1)
        if cfg.beta:  # each token counts once, in whichever microbatches its episode lies
            drift = torch.cat(reference) - torch.cat(new).detach()
            assert update.metrics["kl"] == pytest.approx(float((drift.expm1() - drift).mean()), rel=1e-3)
    assert clipped == {True}
    assert update.padding.repeated or history != "rewritten" or plan not in ("single", "three")


@pytest.mark.parametrize("history", HISTORIES[:2])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_value_loss_and_gae_match_the_reference_across_the_turns_of_an_episode(history, layout):
    model, batch, critic = stock(), batch_of(history), Critic(tiny_model(), seed=0)
    head = {n: getattr(critic, n).detach().clone().requires_grad_() for n in ("value_weight", "value_bias")}
    values = turn_by_turn(partial(oracle.values, model, *head.values()), history)
    before = [row.detach() for row in values]
    returns = [
        torch.tensor(oracle.gae([0.0] * (len(row) - 1) + [score], row.tolist(), 0.9, 0.8)) + row
        for row, score in zip(before, ADVANTAGES.tolist())
    ]
    learner, mask = learner_of(critic, Layout(layout), "budget"), batch.loss_mask
    old = learner.score(batch)
    advantages = gae(token_rewards(ADVANTAGES, torch.zeros_like(old), 0), old, mask, 0.9, 0.8)
    result = gradients_of(
        learner,
        batch,
        partial(value_loss, clip=0.2),
        weights=token_weights(mask),
        old=old,
        returns=advantages + old,
    )
    parameters = dict(model.base_model.named_parameters()) | head
    assert_matches(*result, oracle.value_error(values, before, returns, 0.2), parameters)


def test_an_episode_without_a_reply_counts_in_the_loss_denominator_but_is_not_computed():
    turns = dialogues("kept")[0][0]
    batch, policy = Batch.of([[episode(), episode(*turns)]]), llama(stock(), "shared_prefix", "one")
    result = gradients_of(
        policy,
        batch,
        partial(policy_loss, cfg=PolicyLossConfig()),
        weights=token_weights(batch.loss_mask, "sequence_mean"),
        advantages=torch.tensor([-1.0, 1.0]),
    )
    new = logprobs(stock(), "kept")[:1]
    expected = oracle.gspo(new, [new[0].detach()], [1.0], 1, 1) / 2
    assert_matches(*result, expected, dict(stock().named_parameters()))
