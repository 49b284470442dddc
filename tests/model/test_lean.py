"""The lean blocks and the CPU's layers, against the stock model."""

from functools import partial

import pytest
import torch

from padless.config import LoraConfig
from padless.losses import sft_loss, token_weights
from padless.model import lean
from padless.model.blocks import checkpoint_blocks, compile_blocks
from padless.model.lora import add_lora
from padless.selftest import oracle
from tests.building import assert_matches, awkward_batch, checked, gradients_of, learner, learner_of
from tests.tiny import tiny_model

SLIDING = {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 1024}
VARIANTS = {
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "frozen pad row": ("llama", {"pad_token_id": 0}),
    "untied": ("llama", {"tie_word_embeddings": False, "pad_token_id": 0}),
    "no grouped heads": ("llama", {"num_key_value_heads": 4, "hidden_act": "gelu"}),
    "large eps": ("llama", {"rms_norm_eps": 0.1}),
    "yarn": ("llama", {"rope_parameters": YARN}),
    "mistral": ("windowed", {}),
    "qwen2": ("qwen2", SLIDING),
    "qwen3": ("qwen3", SLIDING),
}


def trained_looking(name, **changes):
    """Fresh norms are all ones and fresh biases zeros, which would hide their misuse."""
    model = tiny_model(name, **changes)
    for parameter in model.parameters():
        parameter.data += 0.3 * torch.randn_like(parameter) * (parameter.ndim == 1)
    return model


def sft_gradients(policy, batch):
    return gradients_of(policy, batch, sft_loss, weights=token_weights(batch.loss_mask))


@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.parametrize("variant", VARIANTS)
def test_lean_blocks_equal_the_oracle(variant, checkpointed):
    name, changes = VARIANTS[variant]
    model, batch = trained_looking(name, **changes), awkward_batch(masks=True)
    policy = learner(model, plan="three")
    assert policy.weights.module.lean
    if checkpointed:
        checkpoint_blocks(policy.weights.module)
    for _ in range(2):  # nothing may be left over from the update before
        result = sft_gradients(policy, batch)
        assert_matches(*result, oracle.sft(model, batch.sequences), dict(model.named_parameters()))


@pytest.mark.parametrize("variant", ["frozen pad row", "untied", "qwen3"])
def test_bf16_microbatches_add_up_near_the_oracle(variant):
    name, changes = VARIANTS[variant]
    model, batch = trained_looking(name, **changes), awkward_batch()
    _, gradients = sft_gradients(learner(model, plan="three", dtype=torch.bfloat16), batch)
    expected = torch.autograd.grad(oracle.sft(model, batch.sequences), list(model.parameters()))
    for actual, wanted in zip(gradients.values(), expected, strict=True):
        assert (actual - wanted).norm() < 0.08 * wanted.norm()


@pytest.mark.parametrize("saved", ["self_attn", "input_layernorm", "layers.1", "embed_tokens"])
def test_modules_that_lora_wraps_after_the_self_check_still_run(saved):
    model, batch = trained_looking("qwen3"), awkward_batch()
    policy, _, _, layout, _ = checked(model)
    add_lora(policy.model, LoraConfig(rank=2, target_modules=["up_proj"], modules_to_save=[saved]), seed=0)
    expected = batch.column(oracle.logprobs(model, member).tolist() for member in batch.sequences)
    torch.testing.assert_close(learner_of(policy, layout).score(batch), expected, atol=2e-4, rtol=0)


def test_compiled_blocks_equal_the_oracle_and_share_their_graphs(monkeypatch):
    graphs = []

    def counting(graph, _):
        graphs.append(graph)
        return graph

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=counting))
    model, batch = trained_looking("llama", num_hidden_layers=5), awkward_batch()
    policy = learner(model, plan="three")
    compile_blocks(policy.weights.module)
    result = sft_gradients(policy, batch)
    assert_matches(*result, oracle.sft(model, batch.sequences), dict(model.named_parameters()))
    assert len(graphs) == 2  # a norm and an MLP


def test_a_lean_block_that_differs_is_not_used(monkeypatch):
    monkeypatch.setattr(lean, "FAMILIES", ("granite",))  # which scales what each block adds
    model, batch = tiny_model("scaled", residual_multiplier=0.5), awkward_batch()
    policy = learner(model)
    assert (policy.weights.module.lean, policy.layout.name) == (False, "shared_prefix")
    result = sft_gradients(policy, batch)
    assert_matches(*result, oracle.sft(model, batch.sequences), dict(model.named_parameters()))


def test_the_last_block_computes_only_positions_that_predict():
    policy, _, _, layout, _ = checked(tiny_model())
    inputs, widths = layout(awkward_batch()), []
    for block in policy.model.model.layers:
        block.mlp.register_forward_pre_hook(lambda _, args: widths.append(args[0].shape[1]))
    policy(inputs)
    assert widths == [inputs.input_ids.shape[1], len(inputs.predictors)]
    assert widths[1] < widths[0]
