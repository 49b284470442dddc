"""Weights in NF4 on the pretend card, and in the memory estimate."""

import pytest
import torch

from padless.config import LoraConfig, ModelConfig
from padless.engines.local.select_decoder import GRAPHS
from padless.model.lora.nf4 import nf4_layers, quantize_model
from padless.model.memory_estimate import GIB
from padless.model.patches import import_bitsandbytes
from padless.model.select_kernels import FastPathChecks, select_nf4_kernel
from tests.building import engine_and_checks, ranks
from tests.gpu.test_memory import T4, estimate_for
from tests.tiny import tiny_model

pytestmark = pytest.mark.skipif(not import_bitsandbytes(), reason="needs bitsandbytes")


@pytest.mark.parametrize("use_kernel", [True, False])
def test_nf4_decoding_is_captured_as_a_cuda_graph_with_or_without_the_nf4_kernel(use_kernel, gpu):
    quantize_model(model := tiny_model(num_hidden_layers=1), "tiny")
    if use_kernel:
        select_nf4_kernel(model, FastPathChecks(ranks()), torch.float32)
    engine, checks = engine_and_checks(model)
    assert GRAPHS not in checks.refused and "packing" not in checks.refused
    matrices = [layer.nf4 for layer in nf4_layers(engine.weights.module).values()]
    assert {(each.packed.is_cuda, each.use_kernel) for each in matrices} == {(True, use_kernel)}


def test_the_memory_estimate_counts_nf4_weights_unsharded_on_every_rank():
    linear, ends = 6.525e9, 2 * 152064 * 3584
    settings = {"lora": LoraConfig(rank=1), "model": ModelConfig(quantize="nf4")}
    one = estimate_for("Qwen2.5-7B", **settings)
    assert one.state_bytes == pytest.approx(linear * 4.5 / 8 + 2 * ends, rel=0.01)
    assert estimate_for("Qwen2.5-7B", ranks=64, **settings).state_bytes > linear * 4.5 / 8
    assert "model.quantize=nf4 lora=default needs about 5.4 GiB" in estimate_for("Qwen2.5-7B").advice(T4)
    assert "4 bits stay whole" in one.advice(2 * GIB)
