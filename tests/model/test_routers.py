"""The load-balancing loss is that of the whole update, however it is cut up."""

import copy
from functools import cache

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from padless.config import LoraConfig, ModelConfig
from padless.errors import UserError
from padless.layout.plan import Planner
from padless.losses import Loss, sft_loss, token_weights
from padless.model.activation_checkpoint import apply_activation_checkpointing
from padless.model.lora.apply import add_lora
from padless.model.routers import RouterLoss, RouterSpec
from padless.selftest import oracle
from tests.building import assert_matches, awkward_batch, checked, gradients_of, learner_of, random_trie
from tests.tiny import tiny_model

COEFFICIENT = 3.0  # so that its gradient is as large as the recipe's
SIX = {"num_experts_per_tok": 2, "num_local_experts": 6}
QWEN = {"num_experts_per_tok": 2, "num_experts": 6, "moe_intermediate_size": 16}
FAMILIES = {
    "qwen3_moe": QWEN | {"num_hidden_layers": 3, "mlp_only_layers": [1]},
    "qwen3_next": {},
    "gpt_oss": SIX | {"head_dim": 8, "sliding_window": 5},
    "granite4": SIX,
}


@cache
def stock(name="mixtral"):
    return tiny_model(name, **FAMILIES.get(name, SIX))


def routers(config, coefficient=COEFFICIENT, use_config_default=True):
    return RouterSpec.from_config(
        ModelConfig("tiny", router_aux_loss_coef=coefficient), config, use_config_default
    )


def balanced(model, layout="auto", plan="one", prepare=None):
    start = checked(model, layout)
    if prepare:
        prepare(start.policy)
    learner = learner_of(start.policy, start.layout, plan)
    learner.router_loss = RouterLoss(routers(model.config), learner.weights)
    return learner


def assert_exact(learner, model, batch, **options):
    options = {"weights": token_weights(batch.loss_mask)} | options
    update, gradients = gradients_of(learner, batch, sft_loss, **options)
    own = oracle.sft(model, [s for s, weights in zip(batch.sequences, options["weights"]) if weights.any()])
    balancing = oracle.load_balancing(model, batch.sequences)
    assert update.metrics["aux_loss"] == pytest.approx(balancing.item(), rel=1e-5)
    trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    # Its gradient counts, and its value is no part of `loss`.
    assert_matches(update, gradients, own + COEFFICIENT * (balancing - balancing.detach()), trained)
    return update


def test_the_reference_load_balancing_loss_equals_transformers_aux_loss_on_a_padded_batch():
    # A copy, since `output_router_logits` leaves hooks on the model that torch.compile cannot trace.
    model, sequences = copy.deepcopy(stock()), awkward_batch().sequences
    ids = pad_sequence([torch.tensor(s.tokens.tolist()) for s in sequences], True, padding_value=-1)
    theirs = model(ids.clamp(min=0), attention_mask=(ids >= 0).long(), output_router_logits=True).aux_loss
    assert oracle.load_balancing(model, sequences).item() == pytest.approx(theirs.item(), rel=1e-6)


@pytest.mark.parametrize(
    ("layout", "plan"),
    [
        *[(layout, "one") for layout in ("global", "shared_prefix")],
        *[(layout, "three") for layout in ("per_microbatch", "packed")],
        ("packed", 7),
        *[("shared_prefix", budget) for budget in (3, 30)],
    ],
)
def test_the_load_balancing_gradient_matches_the_reference_for_any_padding_and_microbatch_size(layout, plan):
    assert_exact(balanced(stock(), layout, plan), stock(), awkward_batch(masks=True))


@pytest.mark.parametrize("name", FAMILIES)
def test_each_moe_family_matches_the_reference_gradient_under_gradient_checkpointing(name):
    learner = balanced(stock(name), plan=12, prepare=apply_activation_checkpointing)
    assert_exact(learner, stock(name), awkward_batch().select([0, 3, 4]))


@pytest.mark.parametrize("targets", [["q_proj", "v_proj"], "all-linear"], ids=["frozen routers", "all"])
def test_the_load_balancing_gradient_under_lora_matches_the_reference(targets):
    def adapt(model):
        add_lora(model, LoraConfig(rank=2, target_modules=targets), seed=0)
        for name, parameter in model.named_parameters():
            if "lora_B" in name:
                parameter.data.normal_(std=0.02)
        return model

    learner = balanced(
        stock(), plan=16, prepare=lambda policy: apply_activation_checkpointing(adapt(policy.model))
    )
    assert_exact(learner, adapt(copy.deepcopy(stock())), random_trie(1))


def test_a_router_in_modules_to_save_counts_once_in_the_load_balancing_loss():
    def adapt(model):
        add_lora(model, LoraConfig(rank=2, target_modules=["q_proj"], modules_to_save=["gate"]), seed=0)
        return model

    learner = balanced(stock(), prepare=lambda policy: adapt(policy.model))
    assert_exact(learner, adapt(copy.deepcopy(stock())), awkward_batch().select([0, 3, 4]))


def test_rows_skipped_by_the_recipes_loss_still_count_in_the_load_balancing_loss():
    batch, learner = awkward_batch(), balanced(stock(), plan=16)
    skip = torch.arange(len(batch)) // 4 == 1
    weights = token_weights(batch.loss_mask & ~skip[:, None])
    assert assert_exact(learner, stock(), batch, skip=skip, weights=weights).padding.skipped == 0
    assert learner.score(batch, skip).equal(learner.score(batch) * ~skip[:, None])

    # Their columns may hold anything, and all rows may be skipped.
    poison, skip = torch.full((len(batch),), torch.nan), torch.ones_like(skip)
    update = learner.update(batch, lambda outputs, by: Loss(outputs.sum(-1) @ by), skip, by=poison)
    assert update.metrics["loss"] == 0 < update.metrics["grad_norm"]


@pytest.mark.parametrize(("budget", "counting_passes"), [(10_000, 0), (16, 1)])
def test_the_extra_forward_pass_that_counts_expert_choices_runs_only_if_needed_and_is_logged(
    budget, counting_passes
):
    batch, learner, positions = awkward_batch(), balanced(stock()), []
    learner.planner = Planner("shared_prefix", max_tokens=budget)
    learner.weights.module.register_forward_pre_hook(
        lambda _, args: positions.append(args[0].seq_counts.numel())
    )

    def padding():
        positions.clear()
        logged = learner.update(batch, sft_loss, weights=token_weights(batch.loss_mask)).padding
        assert logged.computed + logged.repeated == sum(positions)
        return logged

    with_it, learner.router_loss = padding(), None
    assert with_it.repeated == padding().repeated + counting_passes * with_it.computed


def test_load_balancing_is_off_by_default_and_null_takes_the_models_coefficient_except_in_rl():
    config = tiny_model("mixtral", router_aux_loss_coef=0.02, **SIX).config
    assert RouterSpec.from_config(ModelConfig("tiny"), config, use_config_default=True) is None
    assert routers(config, None).coefficient == 0.02
    assert routers(config, 0.5, use_config_default=False).coefficient == 0.5
    assert routers(config, None, use_config_default=False) is routers(config, 0.0) is None


@pytest.mark.parametrize(
    ("name", "changes", "why"),
    [
        ("llama", {}, "is not a mixture of experts"),
        ("granite4", {}, "is not a mixture of experts"),  # whose config has a coefficient all the same
        ("glm4_moe", {"n_routed_experts": 4, "moe_intermediate_size": 8}, "has no such loss"),
    ],
)
def test_router_aux_loss_coef_raises_for_a_model_without_a_load_balancing_loss(name, changes, why):
    config = tiny_model(name, **changes).config
    assert routers(config, None) is routers(config, 0.0) is None
    with pytest.raises(UserError, match=why):
        routers(config, 0.01)
