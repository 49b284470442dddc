"""A loss can read the entropy, and an update can sum several losses, whatever the layout."""

import copy
from dataclasses import replace
from functools import cache, partial

import pytest
import torch

from padless.batch import Batch
from padless.config import DistillLossConfig, DPOLossConfig, PolicyLossConfig
from padless.divergence import Divergence
from padless.errors import UserError
from padless.kernels.fused_head import FusedHead
from padless.layout.inputs import Layout
from padless.layout.plan import Planner
from padless.losses import (
    Loss,
    LossTerm,
    dpo_loss,
    pair_weights,
    policy_loss,
    sft_loss,
    token_weights,
    top_quantile,
)
from padless.losses.term import join_terms
from padless.model.heads import Critic, Policy
from padless.selftest import oracle
from tests.building import CUTS, assert_matches, awkward_batch, gradients_of, learner_of, sequence
from tests.once import differentiated
from tests.tiny import tiny_model

TEMPERATURE, BONUS, SHARE = 0.7, 0.5, 0.4
ADVANTAGES = torch.tensor([1.0, -0.5, 0.3, -0.8, 0.0, 0.0, 0.0, 0.0, -1.2, 0.7, 0.9, -0.4])
SAMPLES = awkward_batch()
stock = cache(tiny_model)


def policy_of(layout="shared_prefix", plan="one", name="llama", fused=True):
    model = copy.deepcopy(stock(name))
    head = FusedHead.from_config(model.config) if fused else None
    return learner_of(Policy(model, head, TEMPERATURE), Layout(layout), plan)


def reply_to(row, response, loss_mask=None):
    sample = SAMPLES.sequences[row]
    return replace(sequence(sample.tokens[: sample.prompt_length], response, loss_mask), temperature=1.0)


# The first reply equals a sample, so the same tokens are scored at two temperatures. The second is wider.
REPLIES = Batch.of(
    [[reply_to(0, SAMPLES.sequences[0].response)], [reply_to(4, range(20, 35), [0, 1, 1] * 5)]]
)
PAIRS = Batch.of([[reply_to(8, [5, 6, 7]), reply_to(8, [9, 8])]], paired=True)


@cache
def three_losses(name):
    """Return the oracle's entropies, its choice of tokens, and GRPO with a bonus + SFT + DPO."""
    model = stock(name)
    new = [oracle.logprobs(model, s, TEMPERATURE) for s in SAMPLES.sequences]
    entropies = [oracle.entropies(model, s, TEMPERATURE) for s in SAMPLES.sequences]
    threshold = torch.cat(entropies).quantile(1 - SHARE)
    kept = [row >= 0.9999 * threshold for row in entropies]
    old = [row.detach() for row in new]
    grpo = oracle.grpo(new, old, old, [a * k for a, k in zip(ADVANTAGES, kept)], 0.2, 0.2, beta=0)
    grpo = grpo - BONUS * torch.cat(entropies)[torch.cat(kept)].mean()
    sft, dpo = oracle.sft(model, REPLIES.sequences), oracle.dpo(model, model, PAIRS.sequences, beta=0.1)
    total = differentiated(grpo + sft + dpo, model.parameters())
    return SAMPLES.column(entropies), SAMPLES.column(kept).bool(), total, sft.item()


@pytest.mark.parametrize(
    ("layout", "plan", "name", "fused"),
    [
        *((*cut, "llama", True) for cut in CUTS),
        ("shared_prefix", "pieces", "capped", True),
        ("shared_prefix", "pieces", "capped", False),
    ],
)
def test_grpo_with_an_entropy_bonus_plus_sft_plus_dpo_matches_the_oracle(layout, plan, name, fused):
    policy, mask = policy_of(layout, plan, name, fused), SAMPLES.loss_mask
    expected_entropy, expected_kept, expected, expected_sft = three_losses(name)
    logprobs, entropy = policy.score(SAMPLES, with_entropy=True)
    torch.testing.assert_close(entropy, expected_entropy, atol=1e-4, rtol=0)
    kept = top_quantile(entropy, mask, SHARE)
    assert kept.equal(expected_kept) and SHARE <= kept.sum() / mask.sum() < SHARE + 0.1

    pairs = {"weights": pair_weights(2), "mask": PAIRS.loss_mask, "reference": policy.score(PAIRS).sum(-1)}
    update, gradients = gradients_of(
        policy,
        SAMPLES,
        partial(policy_loss, cfg=PolicyLossConfig()),
        with_entropy=True,
        weights=token_weights(mask, "sequence_mean"),
        advantages=ADVANTAGES[:, None] * kept,
        old=logprobs,
        entropy_weights=BONUS * token_weights(kept),
        extra_losses={
            "sft": LossTerm(REPLIES, sft_loss, weights=token_weights(REPLIES.loss_mask)),
            "dpo": LossTerm(PAIRS, partial(dpo_loss, cfg=DPOLossConfig()), **pairs),
        },
    )
    assert_matches(update, gradients, expected, dict(stock(name).named_parameters()))
    assert (
        update.metrics["sft/loss"] == pytest.approx(expected_sft, rel=1e-4) and "dpo/margin" in update.metrics
    )
    assert update.metrics["entropy"] == pytest.approx(expected_entropy[mask].mean().item(), rel=1e-4)
    assert policy.updates == 1


def test_a_reply_adds_only_its_own_tokens_and_runs_on_the_rank_of_its_prompt():
    samples = Batch.of([sequence([n] * 30, [n, k, k]) for k in range(4)] for n in range(10, 14))
    replies = Batch.of([sequence([n] * 30, [7] * 5)] for n in (13, 11, 10, 12))
    policy, main = policy_of(plan=60), {"weights": token_weights(samples.loss_mask)}
    sft = LossTerm(replies, sft_loss, weights=token_weights(replies.loss_mask))
    alone = policy.update(samples, sft_loss, **main).padding
    both = policy.update(samples, sft_loss, extra_losses={"sft": sft}, **main).padding
    assert (both.real - alone.real, both.computed - alone.computed, both.repeated) == (4 * 35, 4 * 5, 0)

    joined, _ = join_terms([LossTerm(samples, sft_loss), sft])
    passes = Planner("shared_prefix", max_tokens=100, ranks=2).plan(joined).passes
    assert sum(pass_.microbatch.num_tokens for own in passes for pass_ in own) == both.computed


def test_a_loss_without_rows_adds_nothing_and_still_logs_its_keys():
    policy, nothing = policy_of(), Batch.of([[]])
    weights, model = token_weights(REPLIES.loss_mask), stock("llama")
    update, gradients = gradients_of(
        policy,
        SAMPLES,
        partial(policy_loss, cfg=PolicyLossConfig()),
        skip=torch.ones(12, dtype=torch.bool),
        with_entropy=True,
        weights=token_weights(SAMPLES.loss_mask),
        advantages=ADVANTAGES,
        extra_losses={
            "empty": LossTerm(nothing, sft_loss, weights=token_weights(nothing.loss_mask)),
            "sft": LossTerm(REPLIES, sft_loss, weights=weights),
        },
    )
    assert_matches(update, gradients, oracle.sft(model, REPLIES.sequences), dict(model.named_parameters()))
    assert update.metrics["empty/loss"] == update.metrics["entropy"] == 0


def test_a_distillation_loss_can_read_the_entropy():
    student, model, teacher = policy_of(plan="pieces"), stock("llama"), stock("qwen3")
    against = Divergence.of(policy_of(name="qwen3"), DistillLossConfig("reverse_kl"))
    result = gradients_of(
        student, SAMPLES, lambda kl, entropy: Loss((kl - entropy).sum()), against=against, with_entropy=True
    )
    expected = sum(
        oracle.divergences(model, teacher, s, "reverse_kl", temperature=TEMPERATURE).sum()
        - oracle.entropies(model, s, TEMPERATURE).sum()
        for s in SAMPLES.sequences
    )
    assert_matches(*result, expected, dict(model.named_parameters()))
    with pytest.raises(UserError, match="whose temperature is 1"):
        student.score(REPLIES, against=against)
    with pytest.raises(UserError, match="cannot combine `against`"):
        student.update(SAMPLES, sft_loss, against=against, extra_losses={"sft": LossTerm(REPLIES, sft_loss)})


@pytest.mark.parametrize(
    "faulty",
    [
        lambda logprobs, entropy: Loss(logprobs.sum() + 1e-6 * entropy.mean()),
        lambda logprobs, entropy: Loss((logprobs * (entropy >= entropy.quantile(0.8))).sum()),
    ],
)
def test_a_loss_that_compares_the_entropies_of_its_rows_is_refused_also_as_an_extra_loss(faulty):
    term = LossTerm(SAMPLES, faulty, with_entropy=True)
    with pytest.raises(UserError, match=r"test_several_losses.py.* is not a sum over its rows"):
        policy_of().update(REPLIES, sft_loss, weights=REPLIES.loss_mask, extra_losses={"faulty": term})


def test_extra_losses_must_be_named_terms():
    with pytest.raises(TypeError, match="takes a dict such as"):
        policy_of().update(REPLIES, sft_loss, extra_losses=[LossTerm(SAMPLES, sft_loss)])


def test_a_critic_has_no_entropy():
    with pytest.raises(UserError, match="needs a language model"):
        learner_of(Critic(tiny_model(), seed=0), Layout("packed")).score(SAMPLES, with_entropy=True)


def test_the_top_quantile_keeps_ties_that_rounding_has_broken():
    values, mask = torch.tensor([[9.0, 1.0, 2.0, 2.000001, 1.999999, 3.0]]), torch.arange(6)[None] > 0
    assert top_quantile(values, mask, 0.5).tolist() == [[False, False, True, True, True, True]]
    assert top_quantile(values, mask, 0).tolist() == [[False] * 5 + [True]]
    assert top_quantile(values, mask, 1).equal(mask) and not top_quantile(values, mask & False, 0.5).any()
