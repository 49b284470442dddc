"""How a step is cut up and laid out never changes its loss or gradient."""

import copy
import subprocess
import sys
from dataclasses import asdict, replace
from functools import cache, partial

import pytest
import torch

from padless.batch import Batch
from padless.config import DPOLossConfig, PolicyLossConfig
from padless.errors import UserError
from padless.kernels.fused_head import FusedHead
from padless.kernels.segment_attention import CPU_FLASH
from padless.layout.inputs import Layout
from padless.layout.microbatch import DENSE_LAYOUTS, LAYOUTS
from padless.losses import (
    Loss,
    chosen_weights,
    dpo_loss,
    pair_weights,
    policy_loss,
    sft_loss,
    token_weights,
    value_loss,
)
from padless.model.activation_checkpoint import apply_activation_checkpointing
from padless.model.heads import Critic, Policy
from padless.run.autotune import fullest_microbatches
from padless.selftest import oracle
from tests.building import (
    CUTS,
    assert_matches,
    awkward_batch,
    checked,
    gradients_of,
    learner,
    learner_of,
    sequence,
)
from tests.once import differentiated
from tests.tiny import ARCHITECTURES, tiny_model

UNPACKABLE = ("alibi",)
ADVANTAGES = torch.tensor([1.0, -0.5, 0.3, -0.8, 0.0, 0.0, 0.0, 0.0, -1.2, 0.7, 0.9, -0.4])
TEMPERATURE, CLIPS = 0.7, (0.1, 0.15)
stock = cache(tiny_model)


def llama(model, layout, plan, temperature=1.0):
    """Return a learner for the model without running the self-check, which would dominate the time."""
    policy = Policy(copy.deepcopy(model), FusedHead(), temperature)
    policy.attention = CPU_FLASH
    return learner_of(policy, Layout(layout), plan)


@cache
def started(name, layout):
    return checked(stock(name), layout)


def checked_once(name, layout, plan):
    start = started(name, layout)
    return learner_of(copy.deepcopy(start.policy), start.layout, plan)


@cache
def sft_oracle(name, masks=True):
    model = stock(name)
    return differentiated(oracle.sft(model, awkward_batch(masks).sequences), model.parameters())


@cache
def nudged(seed, by=0.02):
    model = tiny_model()
    torch.manual_seed(seed)
    for parameter in model.parameters():
        parameter.data += by * torch.randn_like(parameter)
    return model


@pytest.mark.parametrize("name", ARCHITECTURES)
@pytest.mark.parametrize(("layout", "plan"), CUTS)
def test_sft_matches_the_reference_implementation(name, layout, plan):
    model, batch = stock(name), awkward_batch(masks=True)
    if name in UNPACKABLE and layout not in DENSE_LAYOUTS:
        with pytest.raises(UserError, match=r"is wrong for this model: its (ALiBi|conv)"):
            learner(model, layout, plan)
        return
    result = gradients_of(
        checked_once(name, layout, plan), batch, sft_loss, weights=token_weights(batch.loss_mask)
    )
    assert_matches(*result, sft_oracle(name), dict(model.named_parameters()))


PREFERENCE_LOSSES = [
    {},
    {"label_smoothing": 0.2},
    {"name": "ipo"},
    {"name": "hinge", "beta": 3.0},  # so that some pairs are past the margin
    {"name": "robust", "label_smoothing": 0.2},
    {"name": "apo_zero", "sft_weight": 0.4},
    {"name": "apo_down"},
    {"name": "simpo", "simpo_gamma": 0.7},
    {"name": "orpo", "sft_weight": 0.1},
]


@cache
def preference_oracles():
    """Return a batch of pairs, and each loss's config with the oracle's loss. Every reply has a token."""
    rows = awkward_batch(masks=True, paired=True).sequences
    rows = [row if row.loss_mask.any() else replace(row, loss_mask=None) for row in rows]
    configs = [DPOLossConfig(**{"beta": 0.3} | settings) for settings in PREFERENCE_LOSSES]
    losses = (oracle.dpo(stock(), nudged(1), rows, **asdict(cfg)) for cfg in configs)
    cases = [(cfg, differentiated(loss, stock().parameters())) for cfg, loss in zip(configs, losses)]
    return Batch.of(zip(rows[0::2], rows[1::2]), paired=True), cases


@pytest.mark.parametrize(("layout", "plan"), CUTS)
def test_every_preference_loss_matches_the_reference_implementation(layout, plan):
    model, (batch, cases) = stock(), preference_oracles()
    policy, mask = llama(model, layout, plan), batch.loss_mask
    reference = llama(nudged(1), layout, plan).score(batch).where(mask, 0).sum(-1)
    columns = {"weights": pair_weights(len(batch)), "mask": mask, "sft_weights": chosen_weights(mask)}
    for cfg, expected in cases:
        columns["reference"] = reference if cfg.has_reference else None
        result = gradients_of(policy, batch, partial(dpo_loss, cfg=cfg), **columns)
        assert_matches(*result, expected, dict(model.named_parameters()))


@cache
def policy_oracle(case):
    """Return the loss's settings, the advantages by row and by token, and the oracle's loss."""
    model, batch = stock(), awkward_batch()
    new, old, reference = (
        [oracle.logprobs(m, s, TEMPERATURE) for s in batch.sequences] for m in (model, nudged(1), nudged(2))
    )
    old, reference = ([row.detach() for row in rows] for rows in (old, reference))
    advantages = ADVANTAGES * (case != "kl term")
    per_token = [torch.linspace(-1, 1, len(row)) + a for row, a in zip(new, advantages)]
    corrected = [a * torch.exp(q - r).clamp(max=1.1) for a, q, r in zip(advantages, old, reference)]
    tokens = sum(map(len, new))
    settings, expected = {
        "grpo": ({"beta": 0.3}, oracle.grpo(new, old, reference, advantages, *CLIPS, 0.3)),
        "policy term": ({}, oracle.grpo(new, old, reference, advantages, *CLIPS, 0)),
        "kl term": ({"beta": 0.3}, oracle.grpo(new, old, reference, advantages, *CLIPS, 0.3)),
        "gspo": ({"ratio": "sequence"}, oracle.gspo(new, old, advantages, *CLIPS)),
        "dr_grpo": (
            {"reduction": "constant_length"},
            oracle.token_sum(new, old, advantages, *CLIPS) / (12 * 50),
        ),
        "dapo": ({"reduction": "token_mean"}, oracle.token_sum(new, old, advantages, *CLIPS) / tokens),
        "ppo": ({"reduction": "token_mean"}, oracle.token_sum(new, old, per_token, *CLIPS) / tokens),
        "capped": ({"importance_cap": 1.1}, oracle.grpo(new, old, reference, corrected, *CLIPS, 0)),
        "cispo": (
            {"surrogate": "cispo", "importance_cap": 1.1, "reduction": "token_mean"},
            oracle.cispo(new, reference, advantages, 1.1),
        ),
    }[case]
    return settings, advantages, per_token, differentiated(expected, model.parameters())


@cache
def nudged_scores(seed, layout, plan, skipped=None):
    skip = None if skipped is None else torch.tensor(skipped)
    return llama(nudged(seed), layout, plan, TEMPERATURE).score(awkward_batch(), skip)


@pytest.mark.parametrize(
    "case", ["grpo", "policy term", "kl term", "gspo", "dr_grpo", "dapo", "ppo", "capped", "cispo"]
)
@pytest.mark.parametrize(("layout", "plan"), CUTS)
def test_policy_losses_match_the_reference_implementation_off_policy(case, layout, plan):
    model, batch = stock(), awkward_batch()
    settings, advantages, per_token, expected = policy_oracle(case)
    cfg = PolicyLossConfig(clip_low=CLIPS[0], clip_high=CLIPS[1], **settings)
    skip = None if cfg.beta or case == "ppo" else advantages == 0
    update, gradients = gradients_of(
        llama(model, layout, plan, TEMPERATURE),
        batch,
        partial(policy_loss, cfg=cfg),
        skip=skip,
        weights=token_weights(batch.loss_mask, cfg.reduction, length=50),
        advantages=batch.column(per_token) if case == "ppo" else advantages,
        old=nudged_scores(1, layout, plan, None if skip is None else tuple(skip.tolist())),
        reference=nudged_scores(2, layout, plan) if cfg.beta else None,
        sampled=nudged_scores(2, layout, plan) if cfg.importance_cap else None,
    )
    assert_matches(update, gradients, expected, dict(model.named_parameters()))
    assert case == "kl term" or 0 < update.metrics["clip_fraction"] < 1
    assert (update.padding.skipped > 0) == (skip is not None)


@cache
def value_oracle():
    model, batch, critic = stock("qwen3"), awkward_batch(), Critic(tiny_model("qwen3"), seed=0)
    critic.attention = CPU_FLASH
    head = {
        name: getattr(critic, name).detach().clone().requires_grad_()
        for name in ("value_weight", "value_bias")
    }
    values = [oracle.values(model, *head.values(), s) for s in batch.sequences]
    torch.manual_seed(0)
    old, returns = ([row.detach() + scale * torch.randn(len(row)) for row in values] for scale in (0.3, 1))
    columns = {
        "weights": token_weights(batch.loss_mask),
        "old": batch.column(old),
        "returns": batch.column(returns),
    }
    parameters = dict(model.base_model.named_parameters()) | head
    expected = differentiated(oracle.value_error(values, old, returns, 0.2), parameters.values())
    return critic, columns, expected, parameters


@pytest.mark.parametrize(("layout", "plan"), CUTS)
def test_value_loss_matches_the_reference_implementation(layout, plan):
    critic, columns, expected, parameters = value_oracle()
    critic = learner_of(copy.deepcopy(critic), Layout(layout), plan)
    update, gradients = gradients_of(critic, awkward_batch(), partial(value_loss, clip=0.2), **columns)
    assert_matches(update, gradients, expected, parameters)
    assert 0 < update.metrics["clip_fraction"] < 1


@pytest.mark.parametrize("name", ["llama", "gpt2", "capped"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_gradient_checkpointing_recomputes_activations_and_gives_the_same_gradient(name, layout):
    model, batch = stock(name), awkward_batch()
    policy, calls = checked_once(name, layout, "one"), []
    apply_activation_checkpointing(policy.weights.module)
    mlp = next(part for path, part in policy.weights.module.named_modules() if path.endswith(".mlp"))
    mlp.register_forward_pre_hook(lambda *_: calls.append(1))
    result = gradients_of(policy, batch, sft_loss, weights=token_weights(batch.loss_mask))
    assert_matches(*result, sft_oracle(name, masks=False), dict(model.named_parameters()))
    assert len(calls) == 2


@pytest.mark.parametrize("layout", LAYOUTS)
def test_bf16_gradients_are_close_to_the_reference(layout):
    model, batch = stock("llama"), awkward_batch()
    policy = learner(model, layout, "budget", dtype=torch.bfloat16)
    _, gradients = gradients_of(policy, batch, sft_loss, weights=token_weights(batch.loss_mask))
    expected = torch.autograd.grad(
        sft_oracle("llama", masks=False), list(model.parameters()), retain_graph=True
    )
    for actual, wanted in zip(gradients.values(), expected, strict=True):
        assert actual.dtype == torch.float32
        assert (actual - wanted).norm() < 0.06 * wanted.norm()
    assert policy.weights.module.model.model.rotary_emb.inv_freq.equal(model.model.rotary_emb.inv_freq)


@cache
def gpt2_logprobs():
    return [oracle.logprobs(stock("gpt2"), s).detach().float() for s in awkward_batch(masks=True).sequences]


@pytest.mark.parametrize(("layout", "plan"), CUTS)
def test_scores_come_back_in_row_order_and_left_padded(layout, plan):
    batch = awkward_batch(masks=True)
    scores = checked_once("gpt2", layout, plan).score(batch)
    assert scores.shape == (12, 12)
    for row, expected in zip(scores, gpt2_logprobs()):
        torch.testing.assert_close(
            row, torch.cat([torch.zeros(12 - len(expected)), expected]), atol=1e-4, rtol=0
        )


def test_the_loss_is_the_mean_over_all_tokens_even_with_microbatches_of_unequal_length():
    batch = Batch.of([[sequence([1], [2])], [sequence([1], [2, 3, 4])]])
    update = learner(stock(), plan="single").update(
        batch,
        lambda outputs, weights, losses: Loss((weights * losses + 0 * outputs).sum()),
        weights=token_weights(batch.loss_mask),
        losses=batch.column([[4], [1, 1, 1]]),
    )
    assert update.metrics["loss"] == 1.75


def test_the_first_dpo_loss_is_ln_2_even_if_the_model_config_has_dropout():
    batch, policy = awkward_batch(paired=True), learner(stock())
    assert stock().config.attention_dropout == 0.5
    columns = {"weights": pair_weights(12), "mask": batch.loss_mask, "reference": policy.score(batch).sum(-1)}
    update = policy.update(batch, partial(dpo_loss, cfg=DPOLossConfig()), **columns)
    assert update.metrics["loss"] == pytest.approx(0.693147, abs=1e-6)


def test_skipping_every_row_equals_an_optimizer_step_with_a_zero_gradient():
    batch, objective = awkward_batch(), partial(policy_loss, cfg=PolicyLossConfig())
    weights, ends = token_weights(batch.loss_mask), []
    for skip in (None, torch.ones(12, dtype=torch.bool)):
        policy = learner(stock(), lr=0.01)
        first = policy.update(batch, objective, weights=weights, advantages=ADVANTAGES)
        before = policy.score(batch)
        second = policy.update(batch, objective, skip=skip, weights=weights, advantages=torch.zeros(12))
        assert second.metrics.keys() == first.metrics.keys()
        ends.append(policy.score(batch))
        assert not ends[-1].equal(before), "momentum still moves the weights"
    assert ends[0].equal(ends[1])
    assert second.padding.computed == 0


def test_tiny_updates_accumulate_in_the_fp32_master_weights_under_bf16():
    policy = learner(stock(), lr=1e-5, dtype=torch.bfloat16)
    weight, master = (
        policy.weights.module.model.model.norm.weight,
        policy.weights.masters["model.model.norm.weight"],
    )
    for _ in range(100):
        weight.sum().backward()
        policy.optimizer.reduce_gradients()
        policy.optimizer.step(policy.optimizer.gradient_norm())
    assert master.tolist() == pytest.approx([0.999] * 32, abs=1e-5)


def test_clipping_scales_the_gradient_and_logs_the_unclipped_norm():
    batch, policy = awkward_batch(), learner(stock())
    policy.optimizer.max_grad_norm = 0.1
    update, gradients = gradients_of(policy, batch, sft_loss, weights=token_weights(batch.loss_mask))
    assert update.metrics["grad_norm"] > 1
    assert torch.cat([g.flatten() for g in gradients.values()]).norm() == pytest.approx(0.1, rel=1e-4)


@pytest.mark.parametrize(
    "loss", [lambda out: Loss(out.sum() * torch.nan), lambda out: Loss((out * 0).sum().sqrt())]
)
def test_a_non_finite_loss_or_gradient_raises_before_the_optimizer_step(loss):
    batch, policy = awkward_batch(), learner(stock(), lr=0.1)
    before = policy.score(batch)
    with pytest.raises(UserError, match="was not applied"):
        policy.update(batch, loss)
    assert policy.score(batch).equal(before)


def test_update_names_a_keyword_tensor_that_has_the_wrong_shape():
    with pytest.raises(ValueError, match=r"'weights' must have shape \[N\] or \[N, R\]"):
        learner(stock()).update(awkward_batch(), sft_loss, weights=torch.ones(12, 12, 1))


@pytest.mark.parametrize(("layout", "plan"), CUTS)
def test_the_dummy_batch_that_measures_memory_is_as_large_as_any_microbatch_and_leaves_no_gradient(
    layout, plan
):
    batch, policy, fed = awkward_batch(), checked_once("llama", layout, plan), []
    policy.weights.module.register_forward_pre_hook(lambda _, args: fed.append(args[0].input_ids.numel()))
    full = next(fullest_microbatches(policy.planner, batch.longest, len(batch), unit_size=1))
    with policy.weights.for_memory_trial(ballast=0) as model:
        model(policy.layout(full)).sum().backward()
    result = gradients_of(policy, batch, sft_loss, weights=token_weights(batch.loss_mask))
    assert fed[0] >= max(fed[1:])
    assert sum(fed[1:]) == result[0].padding.computed + result[0].padding.repeated
    assert_matches(*result, sft_oracle("llama", masks=False), dict(stock("llama").named_parameters()))


def test_the_modules_that_recipes_import_load_no_hugging_face_library():
    program = (
        "import sys, padless.batch, padless.divergence, padless.learner, padless.losses\n"
        "assert not {'transformers', 'peft', 'accelerate'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
