"""Hybrid models on the GPU's path: the model's own convolution, and whole runs in one call of a scan."""

from functools import wraps

import pytest
import torch
from transformers.models.qwen3_5 import modeling_qwen3_5

from padless.batch import Batch
from padless.engines.local.select_decoder import FAST
from padless.kernels.recurrent import checks
from padless.kernels.recurrent.interception import FAST_KERNELS, PLAIN_TORCH
from padless.kernels.recurrent.recurrences import plain_function
from padless.model.activation_checkpoint import apply_activation_checkpointing
from padless.model.select_kernels import KERNEL_PACKAGES
from tests.building import checked, engine_and_checks, learner, learner_of, random_trie
from tests.gpu.test_attention import assert_near_the_oracle
from tests.tiny import HYBRIDS, tiny_model


@pytest.mark.parametrize("name", HYBRIDS)
def test_a_hybrid_model_split_over_several_microbatches_gets_the_reference_gradient(name, gpu, monkeypatch):
    monkeypatch.setitem(checks.PROBE_LENGTH, "cuda", 5)  # the formula's loop is slow on the pretend card
    monkeypatch.setattr(checks, "PACKAGES", {})  # transformers' own functions stand in for theirs
    model = tiny_model(name)
    policy = learner(model, plan=12, dtype=torch.bfloat16)
    assert (policy.layout.name, policy.weights.module.recurrence) == ("shared_prefix", FAST_KERNELS)
    if name == "qwen3_5":
        apply_activation_checkpointing(policy.weights.module)
    assert_near_the_oracle(policy, model, Batch.of([random_trie(0).sequences[:3]]))


@pytest.mark.parametrize(
    ("name", "package"), [("qwen3_5", "flash-linear-attention"), ("granite4", "mamba-ssm")]
)
def test_a_missing_kernel_package_is_named_and_the_plain_torch_fallback_matches_the_reference(
    name, package, gpu, monkeypatch
):
    monkeypatch.setitem(checks.PROBE_LENGTH, "cuda", 5)
    monkeypatch.setattr(checks, "find_spec", lambda module: None)
    start = checked(model := tiny_model(name), dtype=torch.bfloat16)
    assert start.policy.recurrence == PLAIN_TORCH and package in start.checks.refused[KERNEL_PACKAGES]
    policy = learner_of(start.policy, start.layout, 12, dtype=torch.bfloat16)
    assert_near_the_oracle(policy, model, Batch.of([random_trie(0).sequences[:3]]))


def test_a_scan_kernel_that_rounds_fp32_inputs_does_not_fail_the_start_up_check(gpu, monkeypatch):
    monkeypatch.setitem(checks.PROBE_LENGTH, "cuda", 5)
    monkeypatch.setattr(checks, "PACKAGES", {})
    model = tiny_model("qwen3_5")
    plain = plain_function(modeling_qwen3_5.torch_chunk_gated_delta_rule)

    @wraps(plain)
    def kernel(*arguments, **options):
        output, state = plain(*arguments, **options)
        return output.bfloat16().to(output.dtype), state

    monkeypatch.setattr(modeling_qwen3_5, "torch_chunk_gated_delta_rule", kernel)
    _, start = engine_and_checks(model, dtype=torch.bfloat16)
    assert not {FAST, FAST_KERNELS, "shared_prefix"} & set(start.refused)


def test_plain_function_unwraps_a_scan_to_the_torch_version_in_transformers_modeling_file():
    function = plain_function(modeling_qwen3_5.torch_chunk_gated_delta_rule)
    assert function.__code__.co_filename == modeling_qwen3_5.__file__
