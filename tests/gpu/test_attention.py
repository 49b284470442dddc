"""Training on the GPU's kernels, and the start-up checks that guard them."""

import importlib
from functools import partial
from unittest import mock

import pytest
import torch
from torch.nn.attention import _registry, current_flash_attention_impl

from padless.batch import Batch
from padless.kernels import fused_head, kernel_checks, varlen_attention
from padless.kernels.attention import AttentionLayer, AttentionOptions, Unsupported
from padless.kernels.kernel_checks import check_attention
from padless.kernels.prefix_cache import PrefixCache
from padless.kernels.segment_attention import PORTABLE, VARLEN
from padless.layout.inputs import Layout
from padless.layout.microbatch import DENSE_LAYOUTS, LAYOUTS
from padless.layout.plan import Planner
from padless.losses import sft_loss, token_weights
from padless.model import select_kernels
from padless.model.activation_checkpoint import apply_activation_checkpointing
from padless.model.select_kernels import CHUNKED_HEAD, NEWER_FLASH, FastPathChecks
from padless.selftest import oracle
from padless.selftest.checks import compare_tensors, gradients, reference_and_tolerance
from tests.building import awkward_batch, checked, gradients_of, learner, learner_of, sequence
from tests.pretend_gpu import CUDA, flash, off_the_card
from tests.tiny import tiny_model

BF16 = torch.bfloat16


def oracles_gradient(model, batch, dtype):
    with off_the_card():
        return reference_and_tolerance(lambda m: gradients(oracle.sft(m, batch.sequences), m), model, dtype)


def assert_near_the_oracle(policy, model, batch, expected=None):
    _, actual = gradients_of(policy, batch, sft_loss, weights=token_weights(batch.loss_mask))
    compare_tensors(actual, *(expected or oracles_gradient(model, batch, policy.weights.dtype)))


@pytest.mark.parametrize("name", ["qwen3", "windowed", "gpt2"])
def test_one_flash_attention_call_per_layer_gives_the_reference_gradient(name, gpu):
    model, batch = tiny_model(name), awkward_batch(masks=True)
    policy, expected = learner(model, plan="three", dtype=BF16), oracles_gradient(model, batch, BF16)
    for checkpointed in (False, True):
        if checkpointed:
            apply_activation_checkpointing(policy.weights.module)
        for layout in LAYOUTS:
            policy.layout, policy.planner = Layout(layout), policy.planner.with_layout(layout)
            gpu.calls.clear()
            assert_near_the_oracle(policy, model, batch, expected)
            assert gpu.calls["flash backward"] == (0 if layout in DENSE_LAYOUTS else 4 * 2)  # passes x layers


@pytest.mark.parametrize(
    ("gpu", "dtype", "name", "changes", "reason"),
    [
        ({"bf16": False}, torch.float32, "llama", {}, "it needs bf16"),
        ({"bf16": False}, BF16, "llama", {}, "Ampere"),
        ({}, BF16, "capped", {}, "it cannot cap attention scores"),
        ({}, BF16, "qwen3", {"head_dim": 12}, "multiple of 8"),
    ],
    indirect=["gpu"],
)
def test_without_flash_attention_the_reason_is_recorded_and_the_fallback_matches_the_reference(
    gpu, dtype, name, changes, reason
):
    model = tiny_model(name, **changes)
    start = checked(model, dtype=dtype)
    assert (start.policy.attention, start.layout.name) == (PORTABLE, "shared_prefix")
    assert reason in start.checks.refused[VARLEN]
    assert_near_the_oracle(learner_of(start.policy, start.layout, dtype=dtype), model, awkward_batch())


def test_a_50_token_prefix_is_shared_in_one_kernel_call_per_layer_but_a_4_token_prefix_is_not(gpu):
    policy = learner(tiny_model(), dtype=BF16)
    policy.planner = Planner("shared_prefix", 1000, sharing_costs=True)
    forwards = []
    for common in (4, 50):
        batch = Batch.of([sequence([7] * common, [row] * 160)] for row in range(4))
        gpu.calls.clear()
        update, _ = gradients_of(policy, batch, sft_loss, weights=token_weights(batch.loss_mask))
        forwards.append((gpu.calls["flash forward"], update.padding.computed))
    assert forwards == [(2, 4 * 164), (2, 50 + 4 * 160)]


def ignores_scale(kernel, *arguments, scale, **options):
    return kernel(*arguments, **options)


def stops_after_a_tile(kernel, query, key, value, cu_q, cu_k, max_q, *rest, **options):
    output, *others = kernel(query, key, value, cu_q, cu_k, min(max_q, 1024), *rest, **options)
    return output.nan_to_num(), *others


def forgets_far_keys(kernel, *arguments, window_size_left, **options):
    return kernel(*arguments, window_size_left=1023 if window_size_left < 0 else window_size_left, **options)


def window_one_too_wide(kernel, *arguments, window_size_left, **options):
    return kernel(*arguments, window_size_left=window_size_left + (window_size_left > 0), **options)


def always_causal(kernel, *arguments, window_size_right, **options):
    return kernel(*arguments, window_size_right=0, **options)


def logsumexp_in_base_two(kernel, *arguments, **options):
    output, logsumexp, *others = kernel(*arguments, **options)
    return output, logsumexp * 1.4427, *others


def no_gradient_for_keys(kernel, *arguments, **options):
    grad_q, grad_k, grad_v = kernel(*arguments, **options)
    return grad_q, 0 * grad_k, grad_v


def inject_fault(fault, monkeypatch, when=lambda: True):
    name = "backward" if fault is no_gradient_for_keys else "forward"
    real = getattr(flash, name)

    def faulty(card, *arguments, **options):
        kernel = partial(real, card)
        return fault(kernel, *arguments, **options) if when() else kernel(*arguments, **options)

    monkeypatch.setattr(flash, name, faulty)


@pytest.mark.parametrize(
    "fault",
    [
        ignores_scale,
        stops_after_a_tile,
        forgets_far_keys,
        window_one_too_wide,
        always_causal,
        logsumexp_in_base_two,
        no_gradient_for_keys,
    ],
)
def test_a_flash_kernel_with_wrong_results_is_replaced_by_the_fallback(fault, gpu, monkeypatch):
    inject_fault(fault, monkeypatch)
    start = checked(tiny_model("windowed"), dtype=BF16)
    assert start.policy.attention == PORTABLE
    assert "differs from the reference formula" in start.checks.refused[VARLEN]


@pytest.mark.parametrize(
    ("installed", "wrong", "chosen"),
    [
        ((), (), None),
        (("FA3", "FA4"), (), "FA3"),
        (("FA3", "FA4"), ("FA3",), "FA4"),
        (("FA3",), ("FA3",), None),
    ],
)
def test_a_newer_flash_attention_version_is_used_only_if_installed_and_correct(
    installed, wrong, chosen, gpu, monkeypatch
):
    for key in NEWER_FLASH:
        monkeypatch.setitem(_registry._FLASH_ATTENTION_IMPLS, key, mock.Mock)
    monkeypatch.setattr(
        select_kernels, "_is_installed", {NEWER_FLASH[key].module for key in installed}.__contains__
    )
    monkeypatch.setitem(kernel_checks.PROBE_LENGTH, "cuda", kernel_checks.PROBE_LENGTH["cpu"])
    inject_fault(ignores_scale, monkeypatch, when=lambda: current_flash_attention_impl() in wrong)
    start = checked(tiny_model(), dtype=BF16)
    try:
        select_kernels.select_flash_version(start.probe, start.checks, BF16)
        assert current_flash_attention_impl() == chosen
    finally:
        select_kernels.use_built_in_flash()
    assert list(start.checks.refused) == [NEWER_FLASH[key].name for key in wrong]


def test_looking_for_a_newer_flash_attention_imports_no_broken_package(tmp_path, monkeypatch):
    (package := tmp_path / "flash_attn").mkdir()
    (package / "__init__.py").write_text("raise ImportError('undefined symbol')")
    monkeypatch.syspath_prepend(tmp_path)
    assert not select_kernels._is_installed("flash_attn.cute")
    (package / "cute.py").touch()
    importlib.invalidate_caches()
    assert select_kernels._is_installed("flash_attn.cute")


def test_a_fused_head_with_a_wrong_bf16_gradient_is_disabled_in_bf16_but_not_in_fp32(gpu, monkeypatch):
    def halving(ctx, gradient, backward=fused_head._ChunkedReduction.backward):
        _, grad_hidden, *rest = backward(ctx, gradient)
        return None, grad_hidden / 2 if grad_hidden.dtype == BF16 else grad_hidden, *rest

    monkeypatch.setattr(fused_head._ChunkedReduction, "backward", staticmethod(halving))
    model = tiny_model()
    assert CHUNKED_HEAD not in checked(model).checks.refused
    assert "gradient" in checked(model, dtype=BF16).checks.refused[CHUNKED_HEAD]
    assert_near_the_oracle(learner(model, dtype=BF16), model, awkward_batch())


def test_a_fast_path_that_fails_its_check_on_one_rank_is_disabled_on_all():
    class TwoRanks:
        def gather(self, own):
            return [own, "it is wrong on rank 1"]

    checks = FastPathChecks(TwoRanks())
    assert not checks.passes("a path", lambda: None)
    assert checks.refused == {"a path": "it is wrong on rank 1"}


@pytest.mark.parametrize(("name", "changes"), [("sinks", {}), ("shared_keys", {"global_head_dim": 264})])
def test_flash_attention_runs_layers_with_sinks_and_falls_back_only_for_too_large_head_dims(
    name, changes, gpu
):
    model = tiny_model(name, **changes)
    policy = learner(model, dtype=BF16)
    gpu.calls.clear()
    assert_near_the_oracle(policy, model, awkward_batch())
    assert gpu.calls["flash backward"] == 2  # of GPT-OSS's two layers, and of Gemma 4's four
    policy.planner = Planner("shared_prefix", 20)
    assert_near_the_oracle(policy, model, awkward_batch())


SINKS = [AttentionLayer(2, 1, 8, 8, AttentionOptions(1.0), has_sinks=True)]


def test_a_kernel_that_gives_attention_sinks_no_gradient_fails_its_check(gpu, monkeypatch):
    monkeypatch.setattr(varlen_attention, "sinks_backward", lambda *given: 0 * given[-1])
    with pytest.raises(Unsupported, match="gradient"):
        check_attention(VARLEN, SINKS, CUDA, BF16)


def test_a_kernel_that_gives_cached_prefixes_no_gradient_fails_its_check(gpu, monkeypatch):
    monkeypatch.setattr(
        PrefixCache, "read", lambda self, key, _, read=PrefixCache.read: read(self, key, False)
    )
    with pytest.raises(Unsupported, match="gradient"):
        check_attention(VARLEN, SINKS, CUDA, BF16)
