"""The losses, weights and advantages, on small cases with known answers."""

import math

import pytest
import torch

from padless.config import DPOLossConfig, PolicyLossConfig
from padless.errors import UserError
from padless.losses import (
    chosen_weights,
    dpo_loss,
    gae,
    group_advantages,
    overlong_penalty,
    pair_weights,
    policy_loss,
    token_rewards,
    token_weights,
    whiten,
)
from padless.selftest import oracle

MASK = torch.tensor([[False, False, True], [True, True, True]])


def test_equal_rewards_give_advantages_of_exactly_zero():
    for scale in (True, False):
        assert group_advantages(torch.tensor([[0.35] * 7]), scale).tolist() == [0.0] * 7


def test_advantages_are_relative_to_their_group():
    rewards = torch.tensor([[0.0, 1.0, 2.0], [10.0, 14.0, 18.0]])
    assert group_advantages(rewards).tolist() == pytest.approx([-1, 0, 1] * 2, abs=1e-5)
    assert group_advantages(rewards, scale_by_std=False).tolist() == [-1, 0, 1, -4, 0, 4]


def test_gspo_weighs_long_and_short_sequences_equally_when_the_ratio_is_one():
    cfg, weights = PolicyLossConfig(ratio="sequence"), token_weights(MASK, "sequence_mean")
    loss = policy_loss(torch.zeros(2, 3), cfg, weights, torch.tensor([1.0, -1.0]))
    assert loss.total == pytest.approx(0, abs=1e-7)


def test_gspo_keeps_each_tokens_own_advantage():
    logprobs, old = torch.zeros(1, 3, requires_grad=True), torch.tensor([[-0.5, 0.0, -0.4]])
    advantages, weights = torch.tensor([[2.0, -1.0, -3.0]]), torch.full((1, 3), 1 / 3)
    ratio = torch.tensor(0.3).exp()
    for clip, unclipped in ((0.5, torch.ones(3)), (0.2, torch.tensor([0.0, 1, 1]))):
        cfg = PolicyLossConfig(ratio="sequence", clip_high=clip)
        (gradient,) = torch.autograd.grad(
            policy_loss(logprobs, cfg, weights, advantages, old).total, logprobs
        )
        torch.testing.assert_close(gradient, -ratio * advantages * unclipped / 3)


@pytest.mark.parametrize("reduction", ["token_mean", "sequence_mean"])
def test_token_weights_sum_to_one_within_each_minibatch(reduction):
    mask = torch.arange(5) >= torch.tensor([0, 4, 2, 3, 1, 1, 4, 0])[:, None]
    assert [token_weights(part, reduction).sum().item() for part in mask.chunk(4)] == pytest.approx([1.0] * 4)


def test_constant_length_weights_do_not_depend_on_the_padded_width():
    wider = torch.nn.functional.pad(MASK, (5, 0))
    for mask in (MASK, wider):
        assert token_weights(mask, "constant_length", 10).sum() == pytest.approx(4 / 20)


def test_values_outside_the_mask_affect_neither_loss_nor_gradient():
    logprobs, junk = torch.zeros(2, 3, requires_grad=True), torch.where(MASK, 0.0, -1e9)
    cfg = PolicyLossConfig(beta=0.1, importance_cap=2.0)
    loss = policy_loss(logprobs, cfg, token_weights(MASK), torch.ones(2), junk, -junk, 2 * junk).total
    loss.backward()
    assert loss == -1
    assert logprobs.grad.equal(-MASK.float() / 4)


def test_gae_skips_masked_positions():
    mask, junk = torch.tensor([[False, True, True]]), torch.nan
    advantages = gae(torch.tensor([[junk, 0, 1]]), torch.tensor([[junk, 0, 0]]), mask, 1.0, 0.95)
    assert advantages[0].tolist() == pytest.approx([0, 0.95, 1])


def test_gae_equals_its_definition():
    kl, values = torch.randn(2, 2, 3, generator=torch.Generator().manual_seed(0))
    advantages = gae(token_rewards(torch.tensor([2.0, -1.0]), kl, 0.1), values, MASK, 0.9, 0.8)
    for row, score in enumerate([2.0, -1.0]):
        rewards = [-0.1 * each for each in kl[row, MASK[row]].tolist()]
        rewards[-1] += score
        expected = oracle.gae(rewards, values[row, MASK[row]].tolist(), 0.9, 0.8)
        assert advantages[row, MASK[row]].tolist() == pytest.approx(expected, abs=1e-6)


def test_token_rewards_is_empty_if_no_episode_has_a_response_token():
    assert token_rewards(torch.ones(2), torch.zeros(2, 0), 0.1).shape == (2, 0)


def test_whitening_is_over_the_whole_batch():
    column = whiten(torch.tensor([[99.0, 99.0, 3.0], [1.0, 1.0, 3.0]]), MASK)
    assert column.flatten().tolist() == pytest.approx([x * 0.75**0.5 for x in (0, 0, 1, -1, -1, 1)], abs=1e-6)


def test_the_overlong_penalty_falls_over_the_last_fraction_of_the_limit():
    lengths = torch.tensor([1, 80, 90, 100])
    assert overlong_penalty(lengths, 100, 0.2).tolist() == [0, 0, -0.5, -1]
    assert overlong_penalty(lengths, 100, 0.0).tolist() == [0] * 4


@pytest.mark.parametrize("rejected", [-1e-6, 0.0, -200.0])
def test_orpo_is_exact_near_a_probability_of_one_and_finite_at_it(rejected):
    logprobs, mask = (
        torch.tensor([[-1.0], [rejected]], requires_grad=True),
        torch.ones(2, 1, dtype=torch.bool),
    )
    loss = dpo_loss(logprobs, DPOLossConfig("orpo", 1.0), pair_weights(2), mask, None, chosen_weights(mask))
    loss.total.backward()
    assert loss.total.isfinite() and logprobs.grad.isfinite().all()
    if rejected:  # the odds are 1 / (1 / p - 1)
        expected = 1 + math.log1p(math.expm1(1) / math.expm1(-rejected))
        assert loss.total.item() == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(("name", "key"), [("hinge", "label_smoothing"), ("orpo", "simpo_gamma")])
def test_an_option_of_another_preference_loss_is_an_error(name, key):
    with pytest.raises(UserError, match=f"loss.{key} needs"):
        DPOLossConfig(name, **{key: 0.1}).check()
