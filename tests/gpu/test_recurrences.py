"""Hybrid models on the GPU's path: the model's own convolution, and whole runs in one call of a scan."""

import pytest
import torch

from padless.batch import Batch
from padless.model.blocks import checkpoint_blocks
from padless.model.recurrent import checks
from padless.model.recurrent.interception import FAST_KERNELS
from tests.building import learner, random_trie
from tests.gpu.test_attention import assert_near_the_oracle
from tests.tiny import HYBRIDS, tiny_model


@pytest.mark.parametrize("name", HYBRIDS)
def test_passes_give_the_oracles_gradient(name, gpu, monkeypatch):
    monkeypatch.setitem(checks.LONGEST, "cuda", 5)  # the formula's loop is slow on the pretend card
    model = tiny_model(name)
    policy = learner(model, plan=12, dtype=torch.bfloat16)
    assert (policy.layout.name, policy.weights.module.recurrence) == ("shared_prefix", FAST_KERNELS)
    if name == "qwen3_5":
        checkpoint_blocks(policy.weights.module)
    assert_near_the_oracle(policy, model, Batch.of([random_trie(0).sequences[:3]]))
