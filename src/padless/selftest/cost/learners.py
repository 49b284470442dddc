"""Builds full-size models with random weights, set up as a run on an H100 would set them up.

Each is wrapped in a `Learner`, the class that scores and trains a model. On the meta device a model's kernel
launches, memory traffic and FLOPs are counted. On a GPU the model is timed.
"""

import copy
from dataclasses import dataclass, field, replace
from typing import Any
from unittest.mock import patch

import torch
from transformers import AutoModelForCausalLM

from padless.config import RunConfig
from padless.kernels.fused_head import FusedHead
from padless.kernels.recurrent.interception import PLAIN_TORCH
from padless.kernels.segment_attention import VARLEN
from padless.layout.inputs import Layout
from padless.layout.plan import Planner
from padless.learner import Learner
from padless.model.activation_checkpoint import apply_activation_checkpointing
from padless.model.blocks import pin_experts_kernel
from padless.model.compile import Compiler
from padless.model.fsdp import ParallelModel, ReplicatedModel, ShardedModel
from padless.model.heads import Policy
from padless.model.lora.apply import add_lora
from padless.model.memory_estimate import GIB, MemoryEstimate
from padless.optim import Optimizer
from padless.parallel.ranks import Ranks
from padless.selftest.cost.inductor import CountingBackend

H100_MEMORY = int(79.2 * GIB)
CONTEXT_BYTES = 2 * GIB  # assumed for CUDA's context, cuBLAS and NCCL


@dataclass
class H100Run:
    """Builds one run's models, with the kernels and tokens per microbatch that an H100 would get.

    Recurrent layers run in pure PyTorch, because the cost model cannot count the FLOPs and memory traffic of
    their optional kernel packages.
    """

    cfg: RunConfig
    model_config: Any
    ranks: Ranks
    layout: str = "shared_prefix"
    backend: CountingBackend | str | None = field(default_factory=CountingBackend)  # None runs eagerly

    def __post_init__(self) -> None:
        estimate = MemoryEstimate.from_config(
            self.cfg, self.model_config, torch.bfloat16, self.ranks.size, False
        )
        estimate = replace(estimate, compiled=bool(self.backend))
        self.memory_estimate = estimate.keep_gathered_if_possible(H100_MEMORY)
        budget = self.cfg.microbatch.max_tokens or self.memory_estimate.token_budget(H100_MEMORY)
        width = self.model_config.get_text_config().hidden_size
        self.planner = Planner(
            self.layout, budget, ranks=self.ranks.size, hidden_size=width, sharing_costs=True
        )

    @property
    def bytes_while_generating(self) -> int:
        """The GPU memory that is taken before the KV cache is allocated: every model, and Adam's moments."""
        estimate = self.memory_estimate
        unsharded_copy = 2 * estimate.model.all if self.ranks.size > 1 else 0
        return CONTEXT_BYTES + estimate.state_bytes - estimate.update_bytes + unsharded_copy

    def policy(self) -> Learner:
        """Build the model to train, wrapped with its optimizer in a `Learner` (which runs updates)."""
        policy, train = self._build_policy(self.model_config, torch.float32), self.cfg.train
        if self.cfg.lora.rank:
            add_lora(policy.model, self.cfg.lora, self.cfg.seed)
        if train.gradient_checkpointing:
            apply_activation_checkpointing(policy)
        weights = self._parallelize(policy)
        optimizer = Optimizer(weights, self.cfg.optimizer, train.max_grad_norm)
        optimizer.state()  # create Adam's moments now, so that the first update does not
        return Learner(weights, self.planner, Layout(self.layout), optimizer)

    def frozen(self, model_config: Any = None) -> Learner:
        """Build a frozen reference model, wrapped in a `Learner` (which computes its log-probs).

        With `model_config`, it builds a distillation teacher of that architecture instead.
        """
        policy = self._build_policy(model_config or self.model_config, torch.bfloat16).requires_grad_(False)
        return Learner(self._parallelize(policy), self.planner, Layout(self.layout))

    def _build_policy(self, config: Any, dtype: torch.dtype) -> Policy:
        with self.ranks.device:
            model = AutoModelForCausalLM.from_config(copy.deepcopy(config), dtype=dtype).eval()
        with patch.object(torch.cuda, "get_device_capability", lambda _: (9, 0)):
            pin_experts_kernel(model, torch.device("cuda"), torch.bfloat16)
        head = FusedHead.from_config(config.get_text_config())
        policy = Policy(model, replace(head, keeps_all_chunks=not self.cfg.train.gradient_checkpointing))
        policy.attention, policy.recurrence = VARLEN, policy.recurrence and PLAIN_TORCH
        return policy

    def _parallelize(self, policy: Policy) -> ParallelModel[Policy]:
        policy.compiler = Compiler(policy, self.backend, checks_head=False) if self.backend else None
        if self.ranks.size == 1:
            return ReplicatedModel(policy, self.ranks, torch.bfloat16)
        weights = ShardedModel(policy, self.ranks, torch.bfloat16, cpu_offload=False)
        weights.keep_gathered(self.memory_estimate.stays_gathered)
        return weights
