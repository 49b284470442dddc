"""Builds a run's policy, reference and critic, and saves them."""

import copy
import shlex
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from padless.checkpoints.store import latest_in
from padless.errors import UserError
from padless.job import Job
from padless.learner import Learner
from padless.model.blocks import checkpoint_blocks, compile_blocks, streamed
from padless.model.choice import CHUNKED_HEAD, Checks, choose_kernels, choose_layout
from padless.model.export import Export, Tensors, WriteFailed, saved_dtype, writing
from padless.model.identity import identify
from padless.model.loading import load_model
from padless.model.lora import add_lora, without_adapters
from padless.model.optimizer import Optimizer
from padless.model.scorers import Critic, Policy
from padless.model.selfcheck import Probe
from padless.model.source import side_files
from padless.model.token_rows import add_token_rows, tokens_to_train
from padless.model.weights import Replicated, S, Sharded, Weights, whole_tensor
from padless.parallel.ranks import Ranks
from padless.rollout import Generator
from padless.rollout.local.choice import choose_decoder, choose_graphs
from padless.rollout.local.engine import LocalEngine
from padless.startup.gpu import Gpu, common_dtype
from padless.startup.trial import fitting_planner


class Models:
    def __init__(self, job: Job, ranks: Ranks, gpu: Gpu | None) -> None:
        self.job, self.cfg, self.ranks, self.gpu = job, job.cfg, ranks, gpu
        self.dtype = common_dtype(job, ranks)
        self.checks, self._learners = Checks(ranks), list[Learner]()
        # In RL the policy is the distribution that rollouts draw from, temperature and all.
        self._temperature = self.cfg.rollout.temperature if job.kind == "prompts" else 1.0

        policy = Policy(load_model(self.cfg.model), None, self._temperature)
        _require_embeddings(job, len(policy.model.get_input_embeddings().weight))
        adapts = self.cfg.lora.rank and not self.cfg.eval_only
        exports = ranks.is_main and not self.cfg.eval_only
        # Read now: the source may change or go while the run lasts.
        self._base = identify(self.cfg.model) if adapts and exports else None
        self._side_files = side_files(self.cfg.model) if exports else {}
        ids = tokens_to_train(self.cfg.lora, policy.model, job.chat) if adapts else []
        with self._loading(), streamed(policy, ranks.device):
            probe = Probe(policy, ranks.device, job.max_length)
            choose_kernels(probe, self.checks, self.dtype)
            self.layout, self.why_not_faster = choose_layout(
                probe, self.checks, self.cfg.padding.name, job.chat.pad_id
            )
            decoder = choose_decoder(probe, self.checks, self.layout, self.dtype)

        self._head = policy.head
        self._adapt(policy.model)
        ids = ids if add_token_rows(policy.model, ids) else []
        self.trained_tokens: list[str] = job.chat.tokenizer.convert_ids_to_tokens(ids)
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
        self.engine = LocalEngine(self.policy.weights, decoder, job.chat, self.cfg.rollout)
        self.generator = Generator(self.engine, ranks, job.chat, self.cfg.rollout)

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
        config = copy.deepcopy(model.config)
        config.dtype = self.dtype  # for `padless export`
        config.save_pretrained(folder)
        for name, content in self._side_files.items():
            (folder / name).write_bytes(content)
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
        """What was trained, into the run's folder. Returns each new folder, by its name."""
        rates = {name: optimizer.cfg.lr for name, optimizer in self.optimizers() if optimizer.has_stepped}
        updated = [name for name, lr in rates.items() if lr] or list(rates)  # a rate of 0 holds one still
        cfg, dtype = self.cfg, saved_dtype(self.cfg.model, self.cfg.lora, self.dtype)
        written: dict[str, Path] = {}
        for name in updated if self.job.steps else ["policy"]:
            made = [name] if name != "policy" else ["model", "adapter"] if cfg.lora.rank else ["model"]
            trained, to = self._gathered(name, torch.float32 if cfg.lora.rank else dtype), folder / made[0]
            try:
                if self.ranks.is_main:
                    self._write(name, trained, dtype, to)
            except WriteFailed as error:
                raise UserError(f"{error}{_what_is_whole(folder, written)}") from error
            written |= {each: folder / each for each in made}
        return written

    def _write(self, name: str, trained: Tensors, dtype: torch.dtype, to: Path) -> None:
        with tempfile.TemporaryDirectory() as temporary:
            export = Export(Path(temporary), self.cfg.model, self._base, self.cfg.lora, dtype)
            with writing(to):
                self.write_model_files(export.files)
            (export.policy if name == "policy" else export.critic)(trained, to)

    def _gathered(self, name: str, dtype: torch.dtype) -> Tensors:
        """Collective. Only the main rank keeps the weights."""
        tensors = {key: buffer.cpu() for key, buffer in self._stored_buffers(name).items()}
        for key, master in self.trained[name].weights.masters.items():
            tensor = whole_tensor(master, self.ranks.device, dtype)
            if self.ranks.is_main:
                tensors[key] = tensor.cpu()
        return tensors

    def _stored_buffers(self, learner: str = "policy") -> Tensors:
        module = self.trained[learner].weights.module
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


def _what_is_whole(folder: Path, written: dict[str, Path]) -> str:
    if written:
        return f" The model is in {written['model']}."
    if latest := latest_in(folder / "checkpoints"):
        return (
            f" The checkpoints are whole. To try elsewhere: padless export {shlex.quote(str(latest))} FOLDER"
        )
    return ""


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
