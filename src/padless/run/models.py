"""Builds a run's policy, reference and critic, and saves them."""

import copy
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from padless.errors import UserError
from padless.job import Job
from padless.learner import Learner
from padless.model.blocks import checkpoint_blocks, compile_blocks, streamed
from padless.model.choice import CHUNKED_HEAD, Checks, choose_kernels, choose_layout
from padless.model.export import export
from padless.model.loading import compute_dtype, load_model
from padless.model.lora import add_lora, without_adapters
from padless.model.optimizer import Optimizer
from padless.model.scorers import Critic, Policy
from padless.model.selfcheck import Probe
from padless.model.weights import Replicated, S, Sharded, Weights, whole_tensor
from padless.ranks import Ranks
from padless.rollout import Generator
from padless.rollout.choice import choose_decoder, choose_graphs
from padless.run.gpu import Gpu
from padless.run.trial import fitting_planner


class Models:
    def __init__(self, job: Job, ranks: Ranks) -> None:
        self.job, self.cfg, self.ranks = job, job.cfg, ranks
        dtypes = ranks.gather(compute_dtype(self.cfg.train.precision, ranks.device))
        self.dtype = torch.float32 if torch.float32 in dtypes else torch.bfloat16
        self.gpu = (
            Gpu.of(job.footprint(self.dtype, ranks.size), ranks) if ranks.device.type == "cuda" else None
        )
        self.checks, self._learners = Checks(ranks), list[Learner]()
        # In RL the policy is the distribution that rollouts draw from, temperature and all.
        self._temperature = self.cfg.rollout.temperature if job.kind == "prompts" else 1.0

        policy = Policy(load_model(self.cfg.model), None, self._temperature)
        if max(job.chat.stop_ids | {job.chat.pad_id}) >= len(policy.model.get_input_embeddings().weight):
            raise UserError("The tokenizer's end or pad token lies outside the model's vocabulary.")
        with self._loading(), streamed(policy, ranks.device):
            probe = Probe(policy, ranks.device, job.max_length)
            choose_kernels(probe, self.checks, self.dtype)
            self.layout, self.why_not_faster = choose_layout(
                probe, self.checks, self.cfg.padding.name, job.chat.pad_id
            )
            decoder = choose_decoder(probe, self.checks, self.layout, self.dtype)

        self._head = policy.head
        self._adapt(policy.model)
        if policy.head and type(policy.model.get_output_embeddings()) is not nn.Linear:
            policy.head, self.checks.refused[CHUNKED_HEAD] = None, "LoRA wraps the head"
        if self.gpu and not policy.head:
            self.gpu = replace(self.gpu, footprint=replace(self.gpu.footprint, chunked_head=False))
        self.planner = job.planner(self.layout.name, ranks.size, self.gpu.token_budget if self.gpu else None)
        self.policy = self._learner(policy, self.cfg.optimizer.lr)
        self.trained = {"policy": self.policy}
        if job.generates:  # the one sample that other recipes show would not repay a graph
            with self._loading():
                decoder = choose_graphs(decoder, probe, self.checks, self.policy.weights)
        self.generator = Generator(self.policy.weights, decoder, job.chat, self.cfg.rollout)

    def reference(self) -> Learner:
        """The starting model, frozen. Under LoRA it is the policy with its adapters off."""
        policy = self.policy.weights.module
        if self.cfg.lora.rank:
            return self._add(self.policy.weights, scoring=partial(without_adapters, policy))
        frozen = Policy(load_model(self.cfg.model), self._head, self._temperature).requires_grad_(False)
        frozen.use_kernels_of(policy)
        return self._add(self._place(frozen))

    def critic(self, lr: float) -> Learner:
        """The starting model with a value head, and an optimizer of its own."""
        model = load_model(self.cfg.model)
        critic = Critic(model, self.cfg.seed)
        critic.use_kernels_of(self.policy.weights.module)
        self._adapt(model)
        self.trained["critic"] = self._learner(critic, lr)
        return self.trained["critic"]

    def fit_microbatches(self, gpu: Gpu) -> None:
        """Call it once every model is built."""
        with self._loading():
            self.tensors()  # which allocates the optimizers' moments
        self.planner = fitting_planner(self.job, list(self.trained.values()), gpu)
        for learner in self._learners:
            learner.planner = self.planner

    def optimizers(self) -> Iterator[tuple[str, Optimizer]]:
        return ((name, learner.optimizer) for name, learner in self.trained.items() if learner.optimizer)

    def tensors(self) -> dict[str, Tensor]:
        """All that a checkpoint holds, as the live tensors."""
        state = {
            f"{name}/{key}": t
            for name, optimizer in self.optimizers()
            for key, t in optimizer.state().items()
        }
        return state | {f"policy/weight/{name}": buffer for name, buffer in self._stored_buffers().items()}

    def write_model_files(self, folder: Path) -> None:
        """What an export needs beside the weights."""
        model, chat = self.policy.weights.module.model, self.job.chat
        model.config.save_pretrained(folder)
        chat.save(folder)
        generation = copy.deepcopy(model.generation_config)
        generation.eos_token_id, generation.pad_token_id = sorted(chat.stop_ids), chat.pad_id
        generation._from_model_config = False
        try:
            generation.save_pretrained(folder)
        except ValueError:  # transformers loads settings that it refuses to save
            type(generation)(eos_token_id=sorted(chat.stop_ids), pad_token_id=chat.pad_id).save_pretrained(
                folder
            )

    def export(self, folder: Path) -> dict[str, Path]:
        """Into the run's folder. Returns what was written, by the name that the console gives it."""
        to = folder / "model"
        trained = {name: buffer.cpu() for name, buffer in self._stored_buffers().items()}
        for name, master in self.policy.weights.masters.items():
            tensor = whole_tensor(master, self.ranks.device, torch.float32)
            if self.ranks.is_main:
                trained[name] = tensor.cpu()
        if self.ranks.is_main:
            with tempfile.TemporaryDirectory() as temporary:
                self.write_model_files(files := Path(temporary) / "files")
                export(trained, files, self.cfg.model, self.cfg.lora, to)
        return {"model": to}

    def _stored_buffers(self) -> dict[str, Tensor]:
        module = self.policy.weights.module
        stored = module.state_dict().keys()
        return {name: buffer for name, buffer in module.named_buffers() if name in stored}

    def _adapt(self, model: Any) -> None:
        if self.cfg.lora.rank and not self.cfg.eval_only:
            add_lora(model, self.cfg.lora, self.cfg.seed)

    def _learner(self, module: S, lr: float) -> Learner:
        if self.cfg.eval_only:
            return self._add(self._place(module.requires_grad_(False)))
        if self.cfg.train.gradient_checkpointing:
            checkpoint_blocks(module)  # before sharding copies the module, so that the trial has it too
        weights = self._place(module)
        if self.cfg.train.compile:
            compile_blocks(module)
        optimizer = Optimizer(weights, replace(self.cfg.optimizer, lr=lr), self.cfg.train.max_grad_norm)
        return self._add(weights, optimizer=optimizer)

    def _add(self, weights: Weights[Any], **rest: Any) -> Learner:
        self._learners.append(Learner(weights, self.planner, self.layout, **rest))
        return self._learners[-1]

    def _place(self, module: S) -> Weights[S]:
        distributed = self.cfg.distributed
        with self._loading():
            if not distributed.shards(self.ranks.size):
                return Replicated(module, self.ranks, self.dtype)
            if not torch.distributed.is_initialized():
                raise UserError(
                    "distributed.cpu_offload needs a launcher, even for one process: ./launch.sh."
                )
            return Sharded(module, self.ranks, self.dtype, distributed.cpu_offload)

    def _loading(self) -> AbstractContextManager[None]:
        return self.gpu.holding_state() if self.gpu else nullcontext()
