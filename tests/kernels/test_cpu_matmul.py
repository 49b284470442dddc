"""The CPU's matmuls and tiled attention are exact, with BLAS and with oneDNN."""

import copy

import pytest
import torch
from torch import nn

from padless.kernels.attention import AttentionOptions
from padless.kernels.cpu import flash_attention, matmul
from padless.kernels.cpu.linear import install_cpu_linear
from padless.kernels.fused_head import FusedHead
from padless.kernels.segment_attention import CPU_FLASH, SegmentAttention
from padless.layout.microbatch import Segment
from tests.kernels.test_segment_attention import expected_output, trained

needs_onednn = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch has no oneDNN")


@pytest.fixture(params=[False, pytest.param(True, marks=needs_onednn)], ids=["blas", "onednn"])
def library(request, monkeypatch):
    calls, onednn = [], matmul.onednn_linear
    monkeypatch.setattr(matmul, "onednn_is_chosen", lambda: request.param)
    monkeypatch.setattr(matmul, "SMALLEST_WEIGHT", 1)
    monkeypatch.setattr(matmul, "GRADIENT_ROWS", 7)
    monkeypatch.setattr(matmul, "onednn_linear", lambda *tensors: calls.append(1) or onednn(*tensors))
    yield
    assert bool(calls) == request.param


@pytest.mark.parametrize("frozen", [False, True])
def test_linear_layers_and_the_head_accumulate_the_same_gradients_as_float64(library, frozen):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 17), nn.Linear(17, 9, bias=False), nn.Linear(9, 20))
    model[1].requires_grad_(not frozen)
    oracle = copy.deepcopy(model).double()
    install_cpu_linear(model)
    for rows in (5, 0, 1, 140):
        inputs, targets, grad_output = (
            torch.randn(rows, 12)[:, ::2],
            torch.randint(20, (rows,)),
            torch.randn(rows),
        )
        expected = oracle(inputs.double()).log_softmax(-1)[range(rows), targets]
        actual = FusedHead().logprobs(model[2], model[:2](inputs[None])[0], targets, 1.0)
        torch.testing.assert_close(actual, expected.float())
        with torch.inference_mode():
            torch.testing.assert_close(model(inputs), oracle(inputs.double()).float())
        actual.backward(grad_output)
        expected.backward(grad_output.double())
    torch.testing.assert_close(
        *([p.grad for p in m.parameters()] for m in (model, oracle)), check_dtype=False, rtol=1e-5, atol=1e-5
    )


@pytest.mark.parametrize(("query_heads", "sinks"), [(2, False), (6, True)])
def test_tiled_cpu_attention_equals_the_reference(library, query_heads, sinks, monkeypatch):
    monkeypatch.setattr(flash_attention, "LARGEST_TRIANGLE", 3)
    monkeypatch.setattr(flash_attention, "MIN_ONEDNN_SCORES", 1)
    monkeypatch.setattr(flash_attention, "ONEDNN_CHUNK", 4)
    torch.manual_seed(0)
    stem, branch = range(13), range(13, 14)
    segments = [Segment(stem, ()), Segment(branch, (stem,)), Segment(range(14, 23), (stem, branch))]
    states = [
        torch.randn(1, 23, heads, 8, requires_grad=True).transpose(1, 2) for heads in (query_heads, 2, 2)
    ]
    options = AttentionOptions(0.3, sinks=torch.randn(query_heads, requires_grad=True) if sinks else None)
    actual = SegmentAttention(segments, torch.device("cpu"), CPU_FLASH)(*states, options)
    expected = expected_output(segments, states, options)
    grad_output, inputs = torch.randn_like(expected), trained(states, options)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(each, inputs, grad_output) for each in (actual, expected))
    )


@needs_onednn
def test_onednn_is_not_used_if_it_rounds_its_inputs_or_raises(monkeypatch):
    onednn = matmul.onednn_linear
    assert matmul.onednn_is_exact()
    monkeypatch.setattr(matmul, "onednn_linear", lambda rows, *rest: onednn(rows.half().float(), *rest))
    assert not matmul.onednn_is_exact()
    monkeypatch.setattr(
        matmul, "onednn_linear", lambda *tensors: torch.ops.mkldnn._linear_pointwise(*tensors)
    )
    assert not matmul.onednn_is_exact()
