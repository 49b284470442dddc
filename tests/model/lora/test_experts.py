"""Adapters on a mixture's experts. The oracle runs peft's own forward."""

import copy

import pytest
import torch
from torch.autograd.graph import saved_tensors_hooks

from padless.config import LoraConfig
from padless.kernels.fused_head import FusedHead
from padless.layout.inputs import Layout
from padless.model.activation_checkpoint import apply_activation_checkpointing
from padless.model.heads import Policy
from padless.model.lora import apply
from padless.model.lora.apply import adapted_parameters, add_lora, disable_adapters, merge_expert_adapters
from padless.selftest import oracle
from padless.selftest.models import build_requests, request_to_sequence, run_requests
from tests.building import awkward_batch, engine, learner_of
from tests.model.adapters import perturb
from tests.model.test_compile import assert_exact, compiled, logprobs, no_graphs_left_over  # noqa: F401
from tests.tiny import tiny_model

# GPT-OSS holds an expert as [in, out], and Mixtral as [out, in].
FAMILIES = ["sinks", "mixtral"]


def adapted(name):
    """Return the same adapted model twice: with padless's forward pass, and with peft's."""
    add_lora(ours := tiny_model(name), LoraConfig(rank=2), seed=0)
    perturb(ours)
    theirs = copy.deepcopy(ours)
    for part in theirs.modules():
        vars(part).pop("forward", None)
    return ours, theirs


@pytest.mark.parametrize(("name", "compiles"), [*((name, False) for name in FAMILIES), ("mixtral", True)])
def test_expert_adapters_match_pefts_gradient_and_can_be_disabled(name, compiles):
    ours, theirs = adapted(name)
    policy, batch = learner_of(Policy(ours, FusedHead()), Layout("shared_prefix"), 20), awkward_batch()
    if compiles:
        compiled(policy)
    assert_exact(policy, theirs, batch)
    with disable_adapters(policy.weights.module):
        torch.testing.assert_close(policy.score(batch), logprobs(tiny_model(name), batch), atol=2e-4, rtol=0)
    apply_activation_checkpointing(policy.weights.module)
    assert_exact(policy, theirs, batch)


@pytest.mark.parametrize("name", FAMILIES)
def test_generation_merges_expert_adapters_once_and_leaves_the_base_weights_as_they_were(name, monkeypatch):
    ours, theirs = adapted(name)
    source, sums, add = engine(ours), [], apply._adapted_weight
    monkeypatch.setattr(apply, "_adapted_weight", lambda layer: sums.append(layer.num_experts) or add(layer))
    before = copy.deepcopy(source.weights.module.state_dict())
    for request in run_requests(source, build_requests([[5, 6, 7]], 2, 5)):
        expected = oracle.logprobs(theirs, request_to_sequence(request))
        torch.testing.assert_close(torch.tensor(request.logprobs), expected.float(), atol=2e-4, rtol=0)
    assert sum(experts > 1 for experts in sums) == 2 * ours.config.num_hidden_layers
    torch.testing.assert_close(source.weights.module.state_dict(), before, atol=0, rtol=0)

    batch = awkward_batch().select([0])
    with merge_expert_adapters(ours, in_place=True, max_bytes=0):  # as on the weights that FSDP has gathered
        torch.testing.assert_close(logprobs(ours, batch), logprobs(theirs, batch), atol=2e-4, rtol=0)


def test_expert_adapters_compile():
    ours, theirs = (each.model.layers[0].mlp for each in adapted("mixtral"))
    ours.experts.get_base_layer().config._experts_implementation = "batched_mm"  # which also traces in fp32
    hidden = torch.randn(1, 3, 32)
    actual = torch.compile(ours, backend="eager", fullgraph=True)(hidden)
    torch.testing.assert_close(actual, theirs(hidden), atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", FAMILIES)
def test_no_copy_of_the_experts_is_saved_for_the_backward_pass(name):
    def copies(model):
        own, saved = {each.untyped_storage() for each in model.parameters()}, set()
        with saved_tensors_hooks(lambda tensor: saved.add(tensor.untyped_storage()), lambda _: None):
            model(torch.arange(3)[None])
        sizes = {each.nbytes for each in adapted_parameters(model) if each.ndim == 3}
        return sum(storage.nbytes() in sizes for storage in saved - own)

    assert list(map(copies, adapted(name))) == [0, 4]
