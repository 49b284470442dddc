"""What an update asks of a GPU, counted on the meta device: launches, bytes and collectives, never times."""

import numpy as np
import pytest
import torch

from padless.batch import Batch, Sequence
from padless.config import RunConfig
from padless.config.train import MicrobatchConfig
from padless.losses import sft_loss, token_weights
from padless.selftest.cost.counter import WorkCounter
from padless.selftest.cost.distributed import meta_ranks
from padless.selftest.cost.inductor import CountingBackend
from padless.selftest.cost.learners import H100Run
from tests.tiny import tiny_model

BLOCKS, TOKENS = 3, 64


def counted_update(ranks=1, passes=1, backend=None, stays_gathered=True):
    config = tiny_model("qwen3", num_hidden_layers=BLOCKS).config
    tokens = np.random.default_rng(0).integers(0, 300, (ranks * passes, TOKENS), dtype=np.int32)
    batch = Batch.of([Sequence(row, 1)] for row in tokens)
    with meta_ranks(0, ranks) as own:
        cfg = RunConfig(microbatch=MicrobatchConfig(max_tokens=TOKENS))
        policy = H100Run(cfg, config, own, backend=backend).policy()
        if not stays_gathered:
            policy.weights.keep_gathered(False)
        assert not any(
            "forward" in vars(part)
            for part in policy.weights.module.modules()
            if type(part) is torch.nn.Linear
        )
        with WorkCounter() as counter:
            policy.update(batch, sft_loss, weights=token_weights(batch.loss_mask))
    return counter.cost()


@pytest.mark.parametrize(
    ("stays_gathered", "gathers"),
    [(True, BLOCKS + 2), (False, 4 * (2 * BLOCKS + 2))],  # the head and the embedding are a unit each
)
def test_fsdp_all_gathers_weights_once_per_update_if_kept_unsharded_and_else_per_microbatch(
    stays_gathered, gathers
):
    collectives = counted_update(ranks=2, passes=4, stays_gathered=stays_gathered).collectives
    assert collectives["all_gather"].launches == gathers
    assert collectives["reduce_scatter"].launches == 4 * (BLOCKS + 2)


def test_inductor_fuses_the_blocks_and_the_head_for_a_gpu():
    try:
        eager, compiled = counted_update(), counted_update(backend=(backend := CountingBackend()))
    finally:
        torch.compiler.reset()
    assert len(backend.schedules) == 3  # a block forward and backward, and the head
    assert compiled.compute.flops == eager.compute.flops
    assert compiled.compute.launches < eager.compute.launches / 2
    assert compiled.compute.bytes < eager.compute.bytes / 2
