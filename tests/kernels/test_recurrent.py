"""Convolutions and scans over a trie, within a pass and across passes."""

import copy
import sys
from functools import cache, partial, wraps

import numpy as np
import pytest
import torch

from padless.batch import Batch
from padless.config import LoraConfig
from padless.errors import UserError
from padless.kernels.fused_head import FusedHead
from padless.kernels.recurrent import recurrences
from padless.kernels.recurrent.interception import FAST_KERNELS, PLAIN_TORCH
from padless.kernels.recurrent.segment_recurrence import batch_pieces, split_into_pieces
from padless.kernels.segment_attention import CPU_FLASH
from padless.layout.inputs import Layout
from padless.losses import sft_loss, token_weights, value_loss
from padless.model.activation_checkpoint import apply_activation_checkpointing
from padless.model.heads import Critic, Policy
from padless.model.lora.apply import add_lora
from padless.model.select_kernels import PACKING
from padless.selftest import oracle
from tests.building import assert_matches, checked, gradients_of, learner_of, random_trie, sequence
from tests.test_passes import pair_case
from tests.tiny import DELTA, HYBRIDS, tiny_model

SHARED = Layout("shared_prefix")
KINDS = ("lfm2", "qwen3_5", "granite4")  # a convolution alone, and each of the scans
stock = cache(tiny_model)


def unchecked(scorer, budget, checkpointed=False):
    scorer.attention = CPU_FLASH
    if checkpointed:
        apply_activation_checkpointing(scorer)
    return learner_of(scorer, SHARED, budget)


def long_trie():
    """Return a batch with near and distant branches, siblings of varied length, and a very long scan."""
    rng = np.random.default_rng(0)
    trunk, other = (rng.integers(1, 300, count).tolist() for count in (330, 25))
    starts = [trunk, trunk[:3], trunk[:270], trunk[:271], trunk[:275], trunk[:300], other, other[:20]]
    rows = [start + rng.integers(1, 300, rng.integers(1, 40)).tolist() for start in starts]
    return Batch.of([[sequence(row[:2], row[2:]) for row in rows]])


def few_branches(seed):
    return Batch.of([random_trie(seed).sequences[:5]])


def assert_sft_matches(policy, model, batch, expected=None):
    result = gradients_of(policy, batch, sft_loss, weights=token_weights(batch.loss_mask))
    trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    assert_matches(*result, oracle.sft(model, batch.sequences) if expected is None else expected, trained)
    assert result[0].padding.repeated > 0 or policy.planner.max_tokens > 1000


@pytest.mark.parametrize(("name", "budget"), list(zip(HYBRIDS, (2, 3, 12, 4, 9), strict=True)))
def test_hybrid_models_match_the_reference_loss_on_random_prefix_trees(name, budget):
    model = stock(name)
    batch, loss, columns, expected = pair_case(model, seed=budget)
    policy = unchecked(Policy(copy.deepcopy(model), FusedHead()), budget)
    update, gradients = gradients_of(policy, batch, loss, **columns)
    assert_matches(update, gradients, expected, dict(model.named_parameters()))
    assert update.padding.repeated > 0


@pytest.mark.parametrize("name", ["qwen3_5", "nemotron_h"])
def test_hybrid_models_match_the_reference_loss_on_long_sequences_with_shared_prefixes(name):
    model, batch = stock(name), long_trie()
    expected = oracle.sft(model, batch.sequences)
    for budget in (150, 10_000):
        assert_sft_matches(
            unchecked(Policy(copy.deepcopy(model), FusedHead()), budget), model, batch, expected
        )


@pytest.mark.parametrize("name", HYBRIDS)
def test_every_lora_adapter_gets_the_reference_gradient_under_gradient_checkpointing(name):
    model = tiny_model(name)
    add_lora(model, LoraConfig(rank=2), seed=0)
    for path, parameter in model.named_parameters():
        if "lora_B" in path:
            parameter.data.normal_(std=0.1)
        if name in KINDS and ".layers.0." in path:  # its states then need no gradient
            parameter.requires_grad_(False)
    policy = unchecked(Policy(copy.deepcopy(model), FusedHead()), 9, checkpointed=True)
    assert_sft_matches(policy, model, few_branches(1))


@pytest.mark.filterwarnings("ignore:LoRA adapter added to ConvNd")
def test_a_lora_adapter_on_a_convolution_raises():
    with pytest.raises(UserError, match=r"reads the weight of .*conv1d directly"):
        add_lora(tiny_model("qwen3_5"), LoraConfig(rank=56, target_modules=["conv1d"]), seed=0)


@pytest.mark.parametrize("name", KINDS)
def test_a_hybrid_critic_matches_the_reference_value_loss(name):
    model, batch, critic = stock(name), few_branches(2), Critic(tiny_model(name), seed=0)
    head = {n: getattr(critic, n).detach().clone().requires_grad_() for n in ("value_weight", "value_bias")}
    values = [oracle.values(model, *head.values(), member) for member in batch.sequences]
    returns = [torch.linspace(-1, 1, len(row)) for row in values]
    result = gradients_of(
        unchecked(critic, 9, checkpointed=True),
        batch,
        partial(value_loss, clip=10.0),
        weights=token_weights(batch.loss_mask),
        old=batch.column(row.detach() for row in values),
        returns=batch.column(returns),
    )
    expected = (torch.cat(values) - torch.cat(returns)).square().mean() / 2
    assert_matches(*result, expected, dict(model.base_model.named_parameters()) | head)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("lfm2_moe", {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1}),
        ("qwen3_5_moe_text", DELTA | {"shared_expert_intermediate_size": 16}),
        ("falcon_h1", {"mamba_n_heads": 4, "mamba_d_state": 8, "mamba_d_ssm": 64, "mamba_chunk_size": 16}),
    ],
)
def test_related_hybrid_families_pass_the_start_up_check(name, changes):
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    model = tiny_model(name, **changes, **experts)
    start = checked(model)
    assert not start.checks.refused
    assert_sft_matches(learner_of(start.policy, start.layout, 9), model, few_branches(3))


def replace_function(monkeypatch, model, name, make):
    """Replace a model's function as a kernel package does, which keeps the plain one as `__wrapped__`."""
    file = sys.modules[type(model).__module__]
    monkeypatch.setattr(file, name, make(getattr(file, name)))


def assert_falls_back(model, reason):
    start = checked(model)
    assert start.policy.recurrence == PLAIN_TORCH and reason in start.checks.refused[FAST_KERNELS]
    assert_sft_matches(learner_of(start.policy, start.layout, 9), model, few_branches(4))


@pytest.mark.parametrize("fault", ["first", "last"])
def test_a_scan_kernel_that_drops_the_recurrent_states_gradient_falls_back_to_plain_torch(fault, monkeypatch):
    def faulty(plain):
        def kernel(*args, initial_states, **kwargs):
            if fault == "first" and initial_states is not None:
                initial_states = initial_states.detach()
            result = plain(*args, initial_states=initial_states, **kwargs)
            return (result[0], result[1].detach()) if fault == "last" and type(result) is tuple else result

        return kernel

    model = stock("granite4")
    with monkeypatch.context() as patch:
        replace_function(patch, model, "mamba2_chunk_scan", lambda plain: wraps(plain)(faulty(plain)))
        assert_falls_back(model, "gradient")
    replace_function(monkeypatch, model, "mamba2_chunk_scan", faulty)  # with nothing to fall back on
    start = checked(model)
    assert start.layout.name == "per_microbatch" and "gradient" in start.checks.refused[PACKING]


def test_a_failing_cpu_delta_rule_falls_back_to_plain_torch(monkeypatch):
    monkeypatch.setattr(recurrences._ChunkScan, "backward", staticmethod(lambda *_: 1 / 0))
    assert_falls_back(stock("qwen3_5"), "ZeroDivisionError")


def test_mamba2s_fused_kernel_is_bypassed_for_packed_inputs_but_not_for_padded_ones(monkeypatch):
    model, batch, fused = tiny_model("granite4").train(), random_trie(5), []
    replace_function(
        monkeypatch, model, "mamba2_split_conv1d_scan_combined", lambda _: lambda *a, **k: fused.append(1)
    )
    policy = copy.deepcopy(Policy(model, FusedHead()))
    packed = policy(SHARED(batch))
    assert not fused
    torch.testing.assert_close(policy(Layout("per_microbatch")(batch)), packed, atol=2e-4, rtol=0)
    assert len(fused) == 2


def test_many_short_responses_save_no_more_activation_memory_than_one_long_one():
    model = tiny_model("qwen3_5", linear_key_head_dim=64, linear_value_head_dim=64)

    def saved_bytes(replies):
        policy, storages = Policy(copy.deepcopy(model), FusedHead()), {}

        def note(tensor):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            policy(SHARED(Batch.of([[sequence([1] * 20, reply) for reply in replies]])))
        return sum(storages.values())

    assert saved_bytes([[token, 1] for token in range(2, 102)]) < saved_bytes([[2] * 200])


def test_completions_of_one_prompt_are_batched_into_one_call_of_the_scan_kernel():
    prompt, rng = list(range(100)), np.random.default_rng(0)
    replies = [[*rng.integers(2, size=4), *rng.integers(300, size=length)] for length in range(30, 46)]
    segments = SHARED(Batch.of([[sequence(prompt, reply) for reply in replies]])).segments
    pieces = split_into_pieces(sorted(segments, key=lambda segment: segment.span.start), ends=())
    assert [len(call) for call in batch_pieces(pieces, call_cost=24)] == [1, 16]
