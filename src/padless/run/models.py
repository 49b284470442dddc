"""Builds a run's policy, reference, teachers and critic, and the engine that samples from the policy."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cache, cached_property, partial
from itertools import chain
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import Tensor, nn

from padless.checkpoints.save import checkpoint_tensors
from padless.config import ModelConfig, TeacherConfig
from padless.engines.local.engine import LocalEngine
from padless.engines.local.select_decoder import DecoderChoice, enable_cuda_graphs, select_decoder
from padless.errors import UserError
from padless.kernels.attention import set_attn_implementation
from padless.kernels.select_kernels import (
    CHUNKED_HEAD,
    SEQUENCE_SPLITTING,
    FastPathChecks,
    can_split_sequences,
    select_flash_version,
    select_kernels,
    select_layout,
    select_nf4_kernel,
    use_built_in_flash,
)
from padless.kernels.self_check import Probe
from padless.layout.plan import Planner
from padless.learner import Learner
from padless.model.activation_checkpoint import apply_activation_checkpointing
from padless.model.blocks import run_in_fp32
from padless.model.classifier import build_classifier, init_score_weight, is_classifier, load_score_weight
from padless.model.heads import Critic, Policy, RewardModel
from padless.model.limits import why_not_in_bf16
from padless.model.loading import load_model
from padless.model.lora.apply import add_lora, disable_adapters
from padless.model.lora.nf4 import nf4_layers
from padless.model.lora.quantize import describe_quantization
from padless.model.lora.token_rows import add_token_rows, tokens_to_train
from padless.model.routers import RouterLoss
from padless.optim import Optimizer
from padless.parallel.fsdp import ParallelModel, ReplicatedModel, S, ShardedModel
from padless.parallel.ranks import Ranks
from padless.run.autotune import autotune_microbatches
from padless.run.compiling import Compiling
from padless.run.job import Job
from padless.run.memory import GpuMemory
from padless.run.teacher import load_teacher

if TYPE_CHECKING:
    from padless.engines.vllm.engine import VllmEngine


class Models:
    def __init__(
        self,
        job: Job,
        ranks: Ranks,
        dtype: torch.dtype,
        gpu: GpuMemory | None,
        generates: bool,
        say: Callable[[str], None],
    ) -> None:
        """If it `generates`, the decoder is checked now, which saves loading the model again for that."""
        self.job, self.cfg, self.ranks, self.dtype, self.gpu = job, job.cfg, ranks, dtype, gpu
        self.servers: VllmEngine | None = None  # under engine=vllm, while they are connected
        self.checks, self._learners = FastPathChecks(ranks), list[Learner]()
        self.teachers: list[tuple[str, Learner]] = []
        self.has_reference = self.complete = False
        self.compiling = Compiling(job, self.checks, bool(gpu), say)

        policy = Policy(self._load(self.cfg.model), None, job.needs.temperature)
        _require_embeddings(job, len(policy.model.get_input_embeddings().weight))
        self._quantised = describe_quantization(policy.model)
        ids = set(job.chat.tokenizer.convert_tokens_to_ids(self.cfg.model.add_tokens))
        if self._uses_lora and job.needs.can_generate:
            ids |= set(tokens_to_train(self.cfg.lora, policy.model, job.chat))
        self._rows = sorted(ids) if self._uses_lora else []
        with self._loading(), run_in_fp32(policy, ranks.device):
            probe = Probe(policy, ranks.device, job.max_length)
            use_built_in_flash()  # an earlier job of a sweep may have chosen another
            select_kernels(probe, self.checks, dtype)
            select_flash_version(probe, self.checks, dtype)
            self.layout, self.why_not_faster = select_layout(
                probe, self.checks, self.cfg.padding.name, job.chat.pad_id
            )
            cuts = can_split_sequences(probe, self.checks, self.layout)
            decodes = generates and not self.cfg.engine.is_remote
            decoder = select_decoder(probe, self.checks, self.layout, dtype) if decodes else None
        self._attention_layers, self._states = probe.layers, probe.recurrent_layers

        self._adapt(policy.model)
        rows = self._rows if add_token_rows(policy.model, self._rows) else []
        self.trained_tokens: list[str] = job.chat.tokenizer.convert_ids_to_tokens(rows)
        if policy.head and type(policy.model.get_output_embeddings()) is not nn.Linear:
            policy.head, self.checks.refused[CHUNKED_HEAD] = None, "LoRA wraps the head"
        if self.gpu and not policy.head:
            self.gpu = self.gpu.assuming(chunked_head=False)
        if self.gpu and policy.head:
            policy.head = replace(policy.head, keeps_all_chunks=not self.cfg.train.gradient_checkpointing)
        self.planner = self._default_planner(cuts)
        trained = policy if job.needs.can_generate else self._reward_model(policy)
        self.policy = self._learner(trained, self.cfg.optimizer.lr)
        if job.routers:
            self.policy.router_loss = RouterLoss(job.routers, self.policy.weights)
        self._compiled(self.policy, "policy")
        if self.gpu and not self.compiling.is_on:  # eager blocks take more memory
            self.gpu = self.gpu.assuming(compiled=False)
            self.policy.planner = self.planner = self._default_planner(cuts)
        self.trained = {"policy": self.policy}  # checkpoints and exports hold all of these
        self.decoder = decoder and self._with_graphs(decoder, probe)

    @cached_property
    def engine(self) -> "LocalEngine | VllmEngine":
        if self.servers:
            return self.servers
        self.decoder = self.decoder or self._late_decoder()
        return LocalEngine(self.policy.weights, self.decoder, self.job.chat, self.cfg.rollout)

    @property
    def changes(self) -> dict[str, str]:
        """For the summary: what the run did to the model as it loaded."""
        added = " ".join(self.cfg.model.add_tokens)
        return {key: text for key, text in (("4 bits", self._quantised), ("added", added)) if text}

    def reference(self) -> Learner:
        """The starting model, frozen. Under LoRA it is the policy with its adapters off."""
        if not self.job.needs.can_generate:
            raise UserError("A recipe that trains a reward model has no reference.")
        self.has_reference = True
        if name := self.cfg.eval.reference:
            source = replace(self.cfg.model, name_or_path=name, revision=None, base=None, base_revision=None)
            return self._compiled(self._add(self._place(self._frozen_policy(source))), "reference")
        if self.cfg.eval_only:  # nothing moves the policy
            return self.policy
        if self._uses_lora:
            scoring = partial(disable_adapters, self.policy.weights.module)
            return self._compiled(self._add(self.policy.weights, scoring=scoring), "reference")
        return self._compiled(self._add(self._place(self._frozen_policy(self.cfg.model))), "reference")

    def teacher(self, cfg: TeacherConfig) -> Learner:
        """Another model, frozen, that scores the policy's tokens at the policy's temperature."""
        if cfg.source not in self.cfg.teachers.values():
            self.job.check_teacher(cfg.source)
        checks, student = FastPathChecks(self.ranks), self.policy.weights.module.model
        vocabulary = len(student.get_input_embeddings().weight)
        with self._loading():
            checked = load_teacher(self.job, cfg.source, vocabulary, checks, self.dtype)
        self.checks.refused |= {f"{path} in the teacher": why for path, why in checks.refused.items()}
        planner = replace(self.planner, layout=checked.layout.name, across_passes=checked.cuts)
        teacher = Learner(self._place(checked.policy, is_teacher=True), planner, checked.layout)
        self.teachers.append((cfg.source.name_or_path, teacher))
        return self._compiled(teacher, "teacher")

    def critic(self, lr: float) -> Learner:
        """The starting model with a value head, and an optimizer of its own."""
        if self.cfg.eval_only:
            return cast(Learner, _BuiltOnUse(partial(self._critic, lr)))
        if self.complete:
            raise UserError("Build the critic before the loop over run.steps(), so that checkpoints hold it.")
        name = "critic" if len(self.trained) == 1 else f"critic_{len(self.trained)}"
        self.trained[name] = self._critic(lr)
        return self.trained[name]

    def fit_microbatches(self, gpu: GpuMemory) -> None:
        """Call it once every model is built."""
        with self._loading():
            self.tensors()  # which allocates the optimizers' moments
        try:
            fitting = autotune_microbatches(self.job, list(self.trained.values()), gpu)
        except UserError:
            if not self._trade_speed_for_memory(gpu):
                raise
            fitting = autotune_microbatches(self.job, list(self.trained.values()), self.gpu or gpu)
        if fitting.across_passes != self.planner.across_passes:
            self.checks.refused[SEQUENCE_SPLITTING] = (
                "the keys and values that it keeps do not fit in the GPU's memory"
            )
        self.planner = fitting
        for learner in self._learners:
            learner.planner = self.planner
        for _, teacher in self.teachers:
            teacher.planner = replace(teacher.planner, max_tokens=fitting.max_tokens)

    def tensors(self) -> dict[str, Tensor]:
        return checkpoint_tensors(self.trained)

    def _trade_speed_for_memory(self, gpu: GpuMemory) -> bool:
        """The head keeps one chunk, and FSDP gathers in every pass. False if that was so already."""
        policy = self.policy.weights.module
        keeps_logits = isinstance(policy, Policy) and policy.head and policy.head.keeps_all_chunks
        if keeps_logits:
            policy.head = replace(policy.head, keeps_all_chunks=False)
        for learner in self._learners:
            if isinstance(learner.weights, ShardedModel):
                learner.weights.keep_gathered(False)
        self.gpu = gpu.assuming(stays_gathered=False)
        return bool(keeps_logits or gpu.footprint.stays_gathered)

    def _default_planner(self, cuts: bool) -> Planner:
        budget = self.gpu.token_budget if self.gpu else None
        return replace(self.job.planner(self.layout.name, self.ranks.size, budget), across_passes=cuts)

    def _compiled(self, learner: Learner, role: str) -> Learner:
        with self._loading():
            self.compiling.check(learner, role)
        return learner

    def _load(self, source: ModelConfig) -> Any:
        model = load_model(source)
        with self._loading():
            select_nf4_kernel(model, self.checks, self.dtype)
        return model

    def _critic(self, lr: float) -> Learner:
        model = self._load(self.cfg.model)
        critic = Critic(model, self.cfg.seed)
        critic.copy_kernels_from(self.policy.weights.module)
        self._adapt(model)
        add_token_rows(model, self._rows if self.cfg.model.add_tokens else [])
        return self._compiled(self._learner(critic, lr), "critic")

    def _reward_model(self, checked: Policy) -> RewardModel:
        """On the backbone that has been through the checks."""
        source, model = self.cfg.model, checked.model
        if self.cfg.lora.tokens not in ("auto", []):
            raise UserError("lora.tokens is for a language model. Use lora.modules_to_save=[embed_tokens].")
        if is_classifier(self.job.model_config):
            score = load_score_weight(source)
        elif self.cfg.eval_only:
            raise UserError(f"{source.name_or_path} is not a reward model, so it has no scores to evaluate.")
        else:
            score = init_score_weight(model, self.cfg.seed)
        set_attn_implementation(model, checked.default_attention)
        reward_model = RewardModel(
            build_classifier(model, score, self.job.chat.pad_id, source.trust_remote_code)
        )
        reward_model.copy_kernels_from(checked)
        return reward_model

    def _frozen_policy(self, source: ModelConfig) -> Policy:
        checked, model = self.policy.weights.module, self._load(source)
        if source != self.cfg.model and _shapes(model) != _shapes(checked.model):
            raise UserError(
                f"eval.reference must be the model that this one was trained from. {source.name_or_path} has "
                "another architecture or size."
            )
        frozen = Policy(model, checked.head, checked.temperature).requires_grad_(False)
        frozen.copy_kernels_from(checked)
        return frozen

    def _late_decoder(self) -> DecoderChoice:
        """The check needs the model as it is stored, and the policy has been cast and perhaps sharded."""
        policy = self._frozen_policy(self.cfg.model)
        with self._loading(), run_in_fp32(policy, self.ranks.device):
            probe = Probe(policy, self.ranks.device, self.job.max_length)
            probe.layers, probe.recurrent_layers = self._attention_layers, self._states
            decoder = select_decoder(probe, self.checks, self.layout, self.dtype)
        return self._with_graphs(decoder, probe)

    def _with_graphs(self, decoder: DecoderChoice, probe: Probe) -> DecoderChoice:
        with self._loading():
            return enable_cuda_graphs(decoder, probe, self.checks, self.policy.weights)

    @property
    def _uses_lora(self) -> bool:
        return bool(self.cfg.lora.rank) and not self.cfg.eval_only

    def _adapt(self, model: Any) -> None:
        if self._uses_lora:
            add_lora(model, self.cfg.lora, self.cfg.seed)

    def _learner(self, module: S, lr: float) -> Learner:
        if self.cfg.eval_only:
            return self._add(self._place(module.requires_grad_(False)))
        if self.cfg.train.gradient_checkpointing:
            apply_activation_checkpointing(
                module
            )  # before sharding copies the module, so that the trial has it too
        weights = self._place(module)
        optimizer = Optimizer(weights, replace(self.cfg.optimizer, lr=lr), self.cfg.train.max_grad_norm)
        return self._add(weights, optimizer=optimizer)

    def _add(self, weights: ParallelModel[Any], **rest: Any) -> Learner:
        self._learners.append(Learner(weights, self.planner, self.layout, **rest))
        return self._learners[-1]

    def _place(self, module: S, is_teacher: bool = False) -> ParallelModel[S]:
        distributed, config = self.cfg.distributed, module.model.config
        if self.dtype != torch.float32 and (reason := why_not_in_bf16(config)):
            raise UserError(
                f"This {config.model_type} model cannot run in bf16: {reason}. Pass train.precision=fp32."
            )
        self.compiling.prepare(module)
        with self._loading():
            if not distributed.shards(self.ranks.size):
                return ReplicatedModel(module, self.ranks, self.dtype)
            if not torch.distributed.is_initialized():
                raise UserError(
                    "distributed.cpu_offload needs a launcher, even for one process: ./launch.sh."
                )
            weights = ShardedModel(
                module, self.ranks, self.dtype, distributed.cpu_offload, distributed.shard_size
            )
        # Models of the policy's size take turns in the room that is left for it. A teacher may be larger.
        weights.keep_gathered(bool(self.gpu and self.gpu.footprint.stays_gathered) and not is_teacher)
        return weights

    def _loading(self) -> AbstractContextManager[None]:
        return self.gpu.holding_state() if self.gpu else nullcontext()


class _BuiltOnUse:
    """Stands in for a learner that an evaluation may never call."""

    def __init__(self, build: Callable[[], Learner]) -> None:
        self._learner = cache(build)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._learner(), name)


def _shapes(model: Any) -> tuple[str, dict[str, tuple[int, ...]]]:
    shapes = {name: tuple(p.shape) for name, p in model.named_parameters(remove_duplicate=False)}
    for name, layer in nf4_layers(model).items():
        shapes[f"{name}.weight"] = layer.nf4.shape[:: -1 if layer.was_conv1d else 1]
    return model.config.model_type, shapes


def _require_embeddings(job: Job, rows: int) -> None:
    """A tokenizer may be larger than the embedding, as Gemma 3's is, if the run uses none of the rest."""
    chat = job.chat
    largest = max(chat.stop_ids | {chat.pad_id})
    if len(chat.tokenizer) > rows:
        for example in chain(job.data.train, job.data.eval or ()):
            largest = max(largest, *(int(sequence.tokens.max()) for sequence in example.sequences))
    if largest >= rows:
        raise UserError(
            f"The token {chat.tokenizer.convert_ids_to_tokens(largest)!r} (id {largest}) lies outside the "
            f"model's vocabulary of {rows}. Use the model's own tokenizer, or save the model again after "
            "`resize_token_embeddings(len(tokenizer))`."
        )
