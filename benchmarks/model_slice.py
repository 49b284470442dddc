"""A one-layer version of a model, with random weights, for benchmarks that time many configurations."""

import time
from dataclasses import replace
from functools import cache

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from padless.batch import Batch
from padless.config import OptimizerConfig
from padless.kernels.fused_head import FusedHead
from padless.kernels.segment_attention import CPU_FLASH, VARLEN
from padless.layout.inputs import Layout
from padless.layout.plan import Planner
from padless.learner import Learner
from padless.losses import sft_loss, token_weights
from padless.model.fsdp import ReplicatedModel
from padless.model.heads import Policy
from padless.model.loading import compute_dtype
from padless.optim import Optimizer
from padless.parallel.ranks import Ranks

get_ranks = cache(Ranks)


def build_one_layer_learner(model: str, planner: Planner, full_vocabulary: bool = False) -> Learner:
    """Return a learner for one layer of `model`, with random weights.

    By default the vocabulary shrinks by the same factor as the depth, so that the LM head keeps its share of
    the work.
    """
    config = AutoConfig.from_pretrained(model)
    if not full_vocabulary:
        config.vocab_size //= config.num_hidden_layers
    config.num_hidden_layers = 1
    policy = Policy(AutoModelForCausalLM.from_config(config).eval(), FusedHead())
    ranks = get_ranks()
    policy.attention = VARLEN if ranks.device.type == "cuda" else CPU_FLASH
    weights = ReplicatedModel(policy, ranks, compute_dtype("auto", ranks.device))
    return Learner(weights, planner, Layout(planner.layout), Optimizer(weights, OptimizerConfig(), 1.0))


def time_update(learner: Learner, batch: Batch) -> float:
    """Return the seconds of one SFT update. Token ids are first wrapped into the model's vocabulary."""
    vocab_size = learner.weights.module.model.config.vocab_size
    sequences = tuple(replace(sequence, tokens=sequence.tokens % vocab_size) for sequence in batch.sequences)
    batch = replace(batch, sequences=sequences)
    started = time.perf_counter()
    learner.update(batch, sft_loss, weights=token_weights(batch.loss_mask))
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - started
