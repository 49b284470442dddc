"""The CPU's linear layers match the unmodified model, also under checkpointing and LoRA."""

import pytest
import torch

from padless.config import LoraConfig
from padless.losses import sft_loss, token_weights
from padless.model.activation_checkpoint import apply_activation_checkpointing
from padless.model.lora.apply import add_lora
from padless.selftest import oracle
from tests.building import assert_matches, awkward_batch, checked, gradients_of, learner, learner_of
from tests.tiny import tiny_model

SLIDING = {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}
VARIANTS = {
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "untied": ("llama", {"tie_word_embeddings": False}),
    "qwen3": ("qwen3", SLIDING),
}


def trained_looking(name, **changes):
    """Return a tiny model with random norms and biases, since ones and zeros would hide their misuse."""
    model = tiny_model(name, **changes)
    for parameter in model.parameters():
        parameter.data += 0.3 * torch.randn_like(parameter) * (parameter.ndim == 1)
    return model


def sft_gradients(policy, batch):
    return gradients_of(policy, batch, sft_loss, weights=token_weights(batch.loss_mask))


@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.parametrize("variant", VARIANTS)
def test_weight_gradients_accumulated_in_place_match_the_reference(variant, checkpointed):
    name, changes = VARIANTS[variant]
    model, batch = trained_looking(name, **changes), awkward_batch(masks=True)
    policy = learner(model, plan="three")
    if checkpointed:
        apply_activation_checkpointing(policy.weights.module)
    for _ in range(2):  # nothing may be left over from the update before
        result = sft_gradients(policy, batch)
        assert_matches(*result, oracle.sft(model, batch.sequences), dict(model.named_parameters()))


@pytest.mark.parametrize("variant", ["untied", "qwen3"])
def test_bf16_gradients_summed_over_microbatches_are_close_to_the_reference(variant):
    name, changes = VARIANTS[variant]
    model, batch = trained_looking(name, **changes), awkward_batch()
    _, gradients = sft_gradients(learner(model, plan="three", dtype=torch.bfloat16), batch)
    expected = torch.autograd.grad(oracle.sft(model, batch.sequences), list(model.parameters()))
    for actual, wanted in zip(gradients.values(), expected, strict=True):
        assert (actual - wanted).norm() < 0.08 * wanted.norm()


@pytest.mark.parametrize("saved", ["self_attn", "embed_tokens"])
def test_linear_layers_that_lora_wraps_after_the_start_up_check_give_correct_logprobs(saved):
    model, batch = trained_looking("qwen3"), awkward_batch()
    policy, _, _, layout, _ = checked(model)
    add_lora(policy.model, LoraConfig(rank=2, target_modules=["up_proj"], modules_to_save=[saved]), seed=0)
    expected = batch.column(oracle.logprobs(model, member).tolist() for member in batch.sequences)
    torch.testing.assert_close(learner_of(policy, layout).score(batch), expected, atol=2e-4, rtol=0)
