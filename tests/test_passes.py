"""Sharing across passes changes no loss or gradient, at any budget and on any number of ranks.

Run as a script, it is one of those ranks.
"""

import copy
import gc
import sys
from functools import partial

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from padless.batch import Batch
from padless.config import DPOLossConfig, LoraConfig, OptimizerConfig
from padless.kernels.fused_head import FusedHead
from padless.kernels.prefix_cache import CachedTensor
from padless.kernels.segment_attention import CPU_FLASH
from padless.layout.inputs import Layout
from padless.layout.plan import Planner
from padless.learner import Learner
from padless.losses import dpo_loss, pair_weights, sft_loss, token_weights
from padless.model.activation_checkpoint import apply_activation_checkpointing
from padless.model.blocks import run_in_fp32
from padless.model.fsdp import ShardedModel, unshard_tensor
from padless.model.heads import Policy
from padless.model.lora.apply import add_lora
from padless.model.select_kernels import SEQUENCE_SPLITTING, can_split_sequences
from padless.optim import Optimizer
from padless.selftest import oracle
from tests.building import (
    assert_matches,
    checked,
    episode,
    gradients_of,
    learner,
    random_trie,
    ranks,
    sequence,
)
from tests.recipes.forked import ForkedRanks
from tests.recipes.lab import ROOT, finish
from tests.tiny import HYBRIDS, tiny_model

FAMILIES = ("llama", *HYBRIDS, "sinks", "shared_keys")


def pair_case(model, seed):
    """Return a case whose loss is nonlinear in every log-prob, and pairs sequences from all over the trie."""
    batch, cfg = random_trie(seed, paired=True), DPOLossConfig(beta=0.3, name="ipo")
    totals = torch.stack([oracle.logprobs(model, member).sum() for member in batch.sequences])
    reference = totals.detach() + torch.linspace(-1, 1, 12).square()
    gaps = (totals - reference)[0::2] - (totals - reference)[1::2]
    columns = {"weights": pair_weights(12), "mask": batch.loss_mask, "reference": reference.float()}
    return batch, partial(dpo_loss, cfg=cfg), columns, (gaps - 1 / 0.6).square().mean()


def row_case(model, seed):
    batch = random_trie(seed)
    return batch, sft_loss, {"weights": token_weights(batch.loss_mask)}, oracle.sft(model, batch.sequences)


@pytest.mark.parametrize("case", [row_case, pair_case])
@pytest.mark.parametrize("name", ["llama", "capped"])
def test_random_prefix_trees_match_the_reference_loss(name, case):
    model = tiny_model(name)
    policy = learner(model)
    first = (name == "llama") == (case is row_case)  # so that each budget meets each model and each loss
    for seed, budget in list(enumerate((1, 2, 3, 5, 9, 14, 22, 35)))[first::2]:
        batch, loss, columns, expected = case(model, seed)
        policy.planner = Planner("shared_prefix", budget)
        update, gradients = gradients_of(policy, batch, loss, **columns)
        assert_matches(update, gradients, expected, dict(model.named_parameters()))
        assert update.padding.repeated > 0 or budget > 20


def trunk_case(model, _):
    """Return a case whose rows mostly extend each other, so that one pass has only fully cached rows."""
    text = list(range(10, 60))
    rows = [text[:length] for length in (5, 8, 11, 12, 17, 24, 33, 41, 50)]
    rows += [text[:9] + list(range(100, 112)), [*text[:30], 99, 99]]
    batch = Batch.of([sequence(row[:3], row[3:])] for row in rows)
    return batch, sft_loss, {"weights": token_weights(batch.loss_mask)}, oracle.sft(model, batch.sequences)


@pytest.mark.parametrize("name", ["llama", *HYBRIDS])
def test_a_prefix_cached_over_several_microbatches_matches_the_reference_loss(name):
    batch, loss, columns, expected = trunk_case(model := tiny_model(name), 0)
    update, gradients = gradients_of(learner(model, plan=8), batch, loss, **columns)
    assert_matches(update, gradients, expected, dict(model.named_parameters()))
    assert any(each.microbatch.loss_seqs and not each.microbatch.slices for each in update.plan.passes[0])


@pytest.mark.parametrize("name", ["llama", "qwen3_5"])
def test_branches_that_episodes_share_are_cached_together_and_match_the_reference_loss(name):
    model, texts = tiny_model(name), [list(range(start, start + 7)) for start in (10, 20, 30)]
    batch = Batch.of(
        [episode(*((text[:2], [*text[2 : 7 - n % 2], 40 + n, 50, 60]) for text in texts))] for n in range(4)
    )
    weights = token_weights(batch.loss_mask)
    update, gradients = gradients_of(learner(model, plan=32), batch, sft_loss, weights=weights)
    assert_matches(update, gradients, oracle.sft(model, batch.sequences), dict(model.named_parameters()))
    assert update.padding.computed == update.padding.distinct
    assert sum(not each.backward for each in update.plan.passes[0]) == 1


def test_one_sequences_prefix_cache_is_freed_before_the_next(monkeypatch):
    policy, storages, alive = learner(tiny_model(), plan=8), [], []

    def keep(kept, tensor, real=CachedTensor.__init__):
        real(kept, tensor)
        storages.append(StorageWeakRef(kept.tensor.untyped_storage()))

    def count(*_):
        alive.append(sum(not storage.expired() for storage in storages))

    monkeypatch.setattr(CachedTensor, "__init__", keep)
    policy.weights.module.register_forward_pre_hook(count)
    batch = Batch.of([sequence([row], [1] * 31)] for row in range(2))
    gc.disable()  # a GPU's memory cannot wait for the collector
    try:
        policy.update(batch, sft_loss, weights=token_weights(batch.loss_mask))
        policy.score(batch)
        count()
    finally:
        gc.enable()
    # A prefix microbatch caches the keys and values of two layers, and its log-probs.
    assert alive == [*[0, 5, 10, 15, 15, 10, 5] * 2, *[0, 5, 10, 15] * 2, 0]


def test_sequence_splitting_is_refused_if_a_layer_is_called_twice():
    model = tiny_model()
    assert can_split_sequences(*checked(model)[1:4])
    model.model.layers[1] = model.model.layers[0]
    policy, probe, checks, layout, _ = checked(model)
    with run_in_fp32(policy, ranks().device):
        assert layout.name == "shared_prefix" and not can_split_sequences(probe, checks, layout)
    assert "differ" in checks.refused[SEQUENCE_SPLITTING]


@pytest.mark.parametrize("count", [2, 3])
def test_each_model_family_matches_the_reference_loss_under_fsdp(count):
    shown = finish(ForkedRanks([sys.executable, "-m", "tests.test_passes"], ROOT, count)).stdout
    assert shown.split() == count * list(FAMILIES)


def check_on_this_rank(name, seed):
    """Two ranks train all weights. Three checkpoint, and train adapters above a frozen first block."""
    model, size = tiny_model(name), ranks().size
    if size == 3:
        linear = [path for path, part in model.named_modules() if path.endswith(("k_proj", "up_proj"))]
        add_lora(model, LoraConfig(rank=2, target_modules=[p for p in linear if ".0." not in p]), seed=0)
        for path, parameter in model.named_parameters():
            if "lora_B" in path:
                parameter.data.normal_(std=0.1)
    policy = Policy(copy.deepcopy(model), FusedHead.from_config(model.config))
    policy.attention = CPU_FLASH  # as the start-up checks choose, which every rank would repeat
    if size == 3:
        apply_activation_checkpointing(policy)
    weights = ShardedModel(policy, ranks(), torch.float32, cpu_offload=False)
    optimizer = Optimizer(weights, OptimizerConfig(lr=0.0, beta1=0.0), max_grad_norm=None)
    trained = {path: parameter for path, parameter in model.named_parameters() if parameter.requires_grad}

    case = trunk_case if name == "lfm2" else (pair_case, row_case)[(seed + size) % 2]
    batch, loss, columns, expected = case(model, seed)
    sharded = Learner(
        weights, Planner("shared_prefix", 6 + 2 * seed, ranks=size), Layout("packed"), optimizer
    )
    with torch.no_grad():
        scores = batch.column(oracle.logprobs(model, member) for member in batch.sequences)
    torch.testing.assert_close(sharded.score(batch), scores, atol=2e-4, rtol=0)
    update = sharded.update(batch, loss, **columns)
    moments = optimizer.state()  # without momentum, the first is the gradient
    gradients = {
        path: unshard_tensor(moments[f"exp_avg/model.{path}"], ranks().device, torch.float32)
        for path in trained
    }
    assert_matches(update, gradients, expected, trained)
    assert update.padding.repeated > 0


if __name__ == "__main__":
    for seed, name in enumerate(FAMILIES):
        check_on_this_rank(name, seed)
        print(name)
    ranks().leave()
