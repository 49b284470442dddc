"""All that is known of a run before any weights load. Real and dry runs both start from it."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from padless.batch import Batch, Example
from padless.config import ModelConfig, RunConfig
from padless.data import Chat, Data, Sampler, load_chat, load_data, make_sampler
from padless.data.vocabulary import load_tokenizer, other_tokens
from padless.errors import UserError
from padless.layout.microbatch import DENSE_LAYOUTS
from padless.layout.plan import Planner
from padless.model.classifier import empty_classifier, is_classifier
from padless.model.footprint import Footprint
from padless.model.limits import context_length, why_not_packable
from padless.model.loading import empty_model, load_config
from padless.model.routers import Routers
from padless.model.source import tokenizer_source
from padless.needs import Needs

CPU_TOKENS = 512  # enough to reach the matrix units' rate; more costs memory and wins little
CPU_ROOM_TO_SHARE = 2048  # bounds the memory that the default budget adds to one sequence's
CPU_MOST_TOKENS = 4096  # longer sequences run in pieces
CPU_EPISODE_TOKENS = 1024  # an episode's length is unknown, and what it shares is held


@dataclass(frozen=True)
class Job:
    cfg: RunConfig
    needs: Needs
    model_config: Any
    chat: Chat
    data: Data
    sampler: Sampler
    routers: Routers | None  # None without a balancing loss

    @classmethod
    def prepare(cls, cfg: RunConfig, needs: Needs) -> "Job":
        model_config, chat = load_config(cfg.model), load_chat(tokenizer_source(cfg.model), cfg.data)
        room, new_tokens = _room(cfg, model_config), needs.new_tokens
        for key in () if needs.rollouts or cfg.eval_only else ("top_k", "top_p", "max_new_tokens"):
            if getattr(cfg.eval, key) is not None:
                raise UserError(f"eval.{key} needs a recipe that generates, or eval_only=true.")
        if not needs.can_generate:
            empty_classifier(empty_model(cfg.model, model_config).config, cfg.model.trust_remote_code)
        elif is_classifier(model_config):
            raise UserError(
                f"{cfg.model.name_or_path} is a classifier, not a language model. To train against it, "
                "use reward=model with reward.name_or_path."
            )
        if new_tokens >= room:
            raise UserError(
                f"rollout.max_new_tokens={new_tokens} leaves no room for a prompt in "
                f"{room} tokens, the lesser of data.max_length and the model's context."
            )
        routers = Routers.to_balance(cfg.model, model_config, by_default=not needs.rollouts)
        data = load_data(
            cfg.data, chat, needs.kind, cfg.seed, room - new_tokens, scored=not needs.can_generate
        )
        if not (len(data.train) or cfg.eval_only):
            raise UserError("There is nothing to train on. Give data.path, or pass eval_only=true.")
        sampler = make_sampler(cfg.sampler, data.train.lengths, cfg.train.batch_size)
        job = cls(cfg, needs, model_config, chat, data, sampler, None if cfg.eval_only else routers)
        job.check_evaluation_fits()
        for teacher in cfg.teachers.values():
            job.check_teacher(teacher)
        return job

    def check_evaluation_fits(self) -> None:
        """No row is dropped for a longer evaluation, so that its length changes nothing else."""
        if (excess := self.longest_generated - self.max_length) > 0:
            raise UserError(
                f"The longest held-out prompt and eval.max_new_tokens={self.eval_new_tokens} do not fit the "
                f"model's context of {self.max_length:,} tokens. Lower it to {self.eval_new_tokens - excess}."
            )

    def check_teacher(self, teacher: ModelConfig) -> None:
        config, name = load_config(teacher), teacher.name_or_path
        if is_classifier(config):
            raise UserError(f"The teacher {name} is a classifier, not a language model.")
        if unlike := other_tokens(self.chat.tokenizer, load_tokenizer(tokenizer_source(teacher))):
            raise UserError(
                f"The teacher {name} has another tokenizer than {self.cfg.model.name_or_path}: {unlike}. "
                "Take a teacher of the student's family, or train on its text with sft.py."
            )
        if (context := context_length(config) or self.longest_generated) < self.longest_generated:
            raise UserError(
                f"The teacher {name} reads {context:,} tokens, and a sequence may have "
                f"{self.longest_generated:,}. Set data.max_length={context}."
            )

    @property
    def steps(self) -> int:
        train = self.cfg.train
        if self.cfg.eval_only:
            return 0
        return train.epochs * len(self.sampler) if train.max_steps is None else train.max_steps

    @property
    def generates(self) -> bool:
        """In the training processes."""
        evaluates = self.cfg.eval_only and self.needs.can_generate
        return (self.needs.rollouts or evaluates) and not self.cfg.engine.is_remote

    @property
    def longest_generated(self) -> int:
        """That a prompt and its reply can be, in training or in evaluation."""
        if self.cfg.env.active:
            return self.max_length
        held_out = self.data.eval or (self.data.train if self.cfg.eval_only else None)
        return max(self.longest, int(held_out.lengths.max()) + self.eval_new_tokens if held_out else 0)

    @property
    def eval_new_tokens(self) -> int:
        return self.needs.new_tokens and (self.cfg.eval.max_new_tokens or self.needs.new_tokens)

    @property
    def room(self) -> int:
        """The tokens that a sequence in training is allowed."""
        return _room(self.cfg, self.model_config)

    @property
    def max_length(self) -> int:
        """The tokens that any sequence is allowed."""
        return max_length(self.cfg, self.model_config) if self.needs.rollouts else self.room

    @property
    def longest(self) -> int:
        """That a sequence in training can be."""
        if self.cfg.env.active:  # an episode may fill its room
            return self.room
        return int(self.data.train.lengths.max(initial=0)) + self.needs.new_tokens

    def footprint(self, dtype: torch.dtype, ranks: int) -> Footprint:
        footprint = Footprint.of(self.cfg, self.model_config, dtype, ranks, self.generates)
        if self.cfg.padding.name in DENSE_LAYOUTS or why_not_packable(self.model_config):
            return footprint
        needs, row = self.needs, self.longest
        if self.cfg.env.active:  # what its template drops from the history comes on top
            row += self.cfg.env.max_turns * needs.new_tokens
            example = needs.group_size * row
        else:
            example = row * (1 + needs.paired) + (needs.group_size - 1) * needs.new_tokens
        # A pair has two sides, a pass may end one group and start the next, and a rank may run one ahead.
        kept = row * (1 + (ranks > 1)) + self.longest * (needs.paired or needs.rollouts)
        return replace(footprint, largest_example=example, kept_tokens=kept)

    def planner(self, layout: str, ranks: int, gpu_budget: int | None) -> Planner:
        """`gpu_budget` is the default token budget of the run's GPUs, if it has any."""
        microbatch, text = self.cfg.microbatch, self.model_config.get_text_config()
        max_tokens = None if microbatch.size else microbatch.max_tokens or gpu_budget or self._cpu_budget()
        return Planner(
            layout, max_tokens, microbatch.size, microbatch.sort, ranks, text.hidden_size, bool(gpu_budget)
        )

    def examples(self, batch: int) -> list[Example]:
        """Of the sampler's batch with that number."""
        return [self.data.train[index] for index in self.sampler.batch(batch)]

    def updates(self, batch: Batch, step: int) -> list[list[int]]:
        """The rows of each of a step's updates, from the seed and the step alone. Examples stay whole."""
        train, examples = self.cfg.train, np.unique(batch.groups)
        parts = min(train.minibatches, len(examples))
        rng = np.random.default_rng([self.cfg.seed, step])
        return [
            np.flatnonzero(np.isin(batch.groups, part)).tolist()
            for _ in range(train.update_epochs)
            for part in np.array_split(rng.permutation(examples), parts)
        ]

    def _cpu_budget(self) -> int:
        if self.cfg.env.active:
            return CPU_EPISODE_TOKENS
        # A budget that one sequence fills would run a long common start forward twice.
        typical = int(np.median(self.data.train.lengths)) if len(self.data.train) else 0
        typical += self.needs.new_tokens
        return int(np.clip(typical + min(2 * typical, CPU_ROOM_TO_SHARE), CPU_TOKENS, CPU_MOST_TOKENS))


def max_length(cfg: RunConfig, model_config: Any) -> int:
    """An evaluation passes `data.max_length` by as much as its replies may be longer than training's."""
    return _room(cfg, model_config, max((cfg.eval.max_new_tokens or 0) - cfg.rollout.max_new_tokens, 0))


def _room(cfg: RunConfig, model_config: Any, extra: int = 0) -> int:
    wanted = cfg.data.max_length + extra
    return min(wanted, context_length(model_config) or wanted)
