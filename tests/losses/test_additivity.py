"""A loss that would depend on the microbatches is refused in its first update, and no other is."""

import copy
from functools import cache, partial

import pytest
import torch
import torch.nn.functional as F

from padless.batch import Batch
from padless.config import DPOLossConfig, PolicyLossConfig
from padless.errors import UserError
from padless.kernels.fused_head import FusedHead
from padless.kernels.segment_attention import CPU_FLASH
from padless.layout.inputs import Layout
from padless.losses import Loss, dpo_loss, pair_weights, policy_loss, sft_loss, token_weights
from padless.losses.additivity import LossArguments, check_additive
from padless.model.heads import Policy
from tests.building import awkward_batch, examples_of, learner_of, sequence
from tests.tiny import tiny_model

ADVANTAGES = torch.tensor([1.0, -0.5, 0.3, -0.8, 0.0, 0.0, 0.0, 0.0, -1.2, 0.7, 0.9, -0.4])
stock = cache(tiny_model)


def policy(plan="one", dtype=torch.float32):
    module = Policy(copy.deepcopy(stock()), FusedHead(), 1.0)
    module.attention = CPU_FLASH
    return learner_of(module, Layout("packed"), plan, lr=0.1, dtype=dtype)


def k3(drift):
    return drift.expm1() - drift


def total_of(formula):
    """Wrap `formula(logprobs, weights, [n, 1] advantages, mask, reference log-probs)` as a loss."""
    return lambda logprobs, w, a, mask, ref: Loss(formula(logprobs, w, a[:, None], mask, ref))


def update(learner, formula, batch=None, advantages=ADVANTAGES, **options):
    batch = batch or awkward_batch()
    columns = {"w": token_weights(batch.loss_mask), "a": advantages[: len(batch)], "mask": batch.loss_mask}
    return learner.update(batch, total_of(formula), ref=learner.score(batch), **columns, **options)


NOT_SUMS = {
    "mean over rows": lambda p, w, a, mask, ref: -p.sum(-1).mean(),
    "mean over tokens": lambda p, w, a, mask, ref: -p[mask].mean(),
    "weights scaled again": lambda p, w, a, mask, ref: -(w * p).sum() / w.sum(),
    "whitening": lambda p, w, a, mask, ref: -(w * p * (a - a.mean()) / (a.std() + 1e-8)).sum(),
    "centring": lambda p, w, a, mask, ref: -(w * p * (a - a.mean())).sum(),
    "maximum": lambda p, w, a, mask, ref: -(w * p * a / a.abs().max().clamp(min=1e-6)).sum(),
    "quantile": lambda p, w, a, mask, ref: -(w * p * (p < p[mask].detach().median())).sum(),
    "softmax over rows": lambda p, w, a, mask, ref: -(w * p * a.softmax(0)).sum(),
    "a small KL, still 0": lambda p, w, a, mask, ref: -(w * p * a).sum() + 1e-3 * k3(ref - p)[mask].mean(),
    "a constant for each call": lambda p, w, a, mask, ref: 1 - (w * p).sum(),
    "random and a mean": lambda p, w, a, mask, ref: -F.dropout(p, 0.1).sum(-1).mean(),
}
PADDED = {
    "mean over the width": lambda p, w, a, mask, ref: -p.mean(-1).sum(),
    "divided by the width": lambda p, w, a, mask, ref: -(w * p).sum() / p.shape[1],
    "counted from the left": lambda p, w, a, mask, ref: -(w * p * 0.9 ** torch.arange(p.shape[1])).sum(),
}
HONEST = {
    "focal": lambda p, w, a, mask, ref: -(w * (1 - p.exp()) ** 2 * p).sum(),
    "mean over a row's tokens": lambda p, w, a, mask, ref: -(p.sum(-1) / mask.sum(-1)).sum() / 12,
    "maximum in a row": lambda p, w, a, mask, ref: (-p).amax(-1).sum(),
    "counted from the right": lambda p, w, a, mask, ref: (
        w * p * 0.9 ** torch.arange(p.shape[1]).flip(0)
    ).sum(),
    "in bf16": lambda p, w, a, mask, ref: -(w.bfloat16() * p.bfloat16() * a.bfloat16()).sum().float(),
    "random": lambda p, w, a, mask, ref: -(w * F.dropout(p, 0.5)).sum(),
    "in place": lambda p, w, a, mask, ref: -(w.mul_(2) * p.clamp_(min=-6)).sum(),
    "value cancels": lambda p, w, a, mask, ref: (w * a * (p - p.detach())).sum(),
    "a table of the step's width": lambda p, w, a, mask, ref: (w * p * torch.linspace(0, 1, 12)).sum(),
}


@pytest.mark.parametrize("plan", ["one", "single"])
@pytest.mark.parametrize("name", NOT_SUMS | PADDED)
def test_a_non_additive_loss_raises_before_the_optimizer_step(name, plan):
    learner = policy(plan)
    with pytest.raises(
        UserError, match="changes with the padding" if name in PADDED else "not a sum over its"
    ):
        update(learner, (NOT_SUMS | PADDED)[name])
    assert not learner.has_moved


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", HONEST)
def test_a_loss_that_sums_over_rows_passes_the_check_and_trains(name, dtype):
    assert update(policy("budget", dtype), HONEST[name]).metrics["grad_norm"] > 0


@pytest.mark.parametrize("name", ["mean over rows", "maximum", "mean over the width"])
def test_a_non_additive_loss_is_detected_even_in_a_batch_of_one_unpadded_row(name):
    with pytest.raises(UserError, match="was not applied"):
        update(policy(), (NOT_SUMS | PADDED)[name], Batch.of([[sequence([1, 2], [3, 4, 5])]]))


def test_a_loss_that_takes_a_token_index_for_each_row_passes_the_check():
    def first_token(logprobs, place, length):
        return Loss(-(logprobs.gather(1, place[:, None])[:, 0] / length).sum())

    mask = (batch := awkward_batch()).response_mask
    result = policy().update(batch, first_token, place=mask.int().argmax(-1), length=mask.sum(-1))
    assert result.metrics["grad_norm"] > 0


def test_a_loss_that_takes_a_mean_is_detected_even_if_the_first_advantages_are_all_zero():
    def formula(p, w, a, mask, ref):
        return -(p * a)[mask].mean() + (w * k3(ref - p)).sum()

    with pytest.raises(UserError, match="not a sum"):
        update(policy(), formula, advantages=torch.zeros(12))
    update(learner := policy(), formula, skip=torch.ones(12, dtype=torch.bool))
    with pytest.raises(UserError, match="not a sum"):
        update(learner, formula)


def test_a_loss_that_depends_on_other_rows_raises():
    with pytest.raises(UserError, match="fails when it is given 1 of the rows"):
        update(policy(), lambda p, w, a, mask, ref: (p.sum(-1).view(-1, 4).softmax(-1) * a.view(-1, 4)).sum())
    twice, own = awkward_batch().select([*range(12)] * 2), ADVANTAGES.repeat(2)  # which is not a column
    with pytest.raises(UserError, match="fails when it is given 16 of the rows"):
        policy().update(twice, lambda logprobs: Loss(logprobs.sum(-1) @ own))
    batch = awkward_batch(paired=False)
    columns = {"weights": pair_weights(12), "mask": batch.loss_mask, "reference": torch.zeros(12)}
    with pytest.raises(UserError, match=r"`dpo_loss` .* not a sum"):
        policy().update(batch, partial(dpo_loss, cfg=DPOLossConfig()), **columns)


def test_the_loss_is_checked_only_in_its_first_update_and_the_check_leaves_the_rng_state_unchanged():
    learner, batch, calls, states = policy(), awkward_batch(), [], []

    def noisy(logprobs, scale, weights):
        calls[-1] += 1
        return sft_loss(F.dropout(logprobs, 0.1) * scale, weights)

    for scale in (1, 2):
        calls.append(0)
        torch.manual_seed(0)
        learner.update(batch, partial(noisy, scale=scale), weights=token_weights(batch.loss_mask))
        states.append(torch.get_rng_state())
    assert calls[0] > 1 == calls[1] and states[0].equal(states[1])


@pytest.mark.parametrize("name", ["sigmoid", "ipo", "hinge", "apo_zero", "simpo", "gspo"])
def test_rounding_errors_in_long_rows_do_not_fail_the_additivity_check(name):
    torch.manual_seed(0)
    mask = torch.arange(8000) >= torch.randint(4000, (8, 1))
    logprobs = -6 * torch.rand(8, 8000) * mask
    loss = partial(dpo_loss, cfg=DPOLossConfig(name=name, beta=0.5))
    columns = {"weights": pair_weights(8), "mask": mask, "reference": logprobs.sum(-1)}
    if name == "gspo":
        loss = partial(policy_loss, cfg=PolicyLossConfig(ratio="sequence", clip_low=3e-4, clip_high=4e-4))
        columns = {"weights": token_weights(mask), "advantages": torch.randn(8), "old": logprobs}
    assert check_additive(loss, LossArguments(logprobs, columns, mask), paired=name != "gspo")


@pytest.mark.parametrize(
    ("loss", "found"),
    [(torch.sum, r"not a tensor of shape \[\]"), (Loss, r"not Loss\(a tensor of shape \[12, 12\]\)")],
)
def test_a_loss_that_returns_the_wrong_type_raises(loss, found):
    with pytest.raises(UserError, match=found):
        policy().update(awkward_batch(), loss)


def test_update_and_score_raise_on_a_batch_of_prompts_without_responses():
    batch = Batch.of_examples(examples_of([[1, 2], [3]]))
    with pytest.raises(UserError, match="reply_batch"):
        policy().update(
            batch, sft_loss, skip=~batch.loss_mask.any(-1), weights=token_weights(batch.loss_mask)
        )
    with pytest.raises(UserError, match="only prompts"):
        policy().score(batch)
