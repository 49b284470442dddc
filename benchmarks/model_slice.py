"""A one-layer slice of a model, with random weights, for benchmarks that time many configurations."""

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
from padless.model.heads import Policy
from padless.model.loading import compute_dtype
from padless.optim import Optimizer
from padless.parallel.fsdp import ReplicatedModel
from padless.parallel.ranks import Ranks

ranks = cache(Ranks)


def sliced_learner(model: str, planner: Planner, whole_vocabulary: bool = False) -> Learner:
    """The vocabulary shrinks with the depth, so that the head keeps its share of the work."""
    config = AutoConfig.from_pretrained(model)
    config.vocab_size //= 1 if whole_vocabulary else config.num_hidden_layers
    config.num_hidden_layers = 1
    policy = Policy(AutoModelForCausalLM.from_config(config).eval(), FusedHead())
    dtype, on_gpu = compute_dtype("auto", ranks().device), ranks().device.type == "cuda"
    policy.attention = VARLEN if on_gpu else CPU_FLASH
    weights = ReplicatedModel(policy, ranks(), dtype)
    return Learner(weights, planner, Layout(planner.layout), Optimizer(weights, OptimizerConfig(), 1.0))


def seconds_to_update(learner: Learner, batch: Batch) -> float:
    vocabulary = learner.weights.module.model.config.vocab_size
    batch = replace(batch, sequences=tuple(replace(s, tokens=s.tokens % vocabulary) for s in batch.sequences))
    started = time.perf_counter()
    learner.update(batch, sft_loss, weights=token_weights(batch.loss_mask))
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - started
