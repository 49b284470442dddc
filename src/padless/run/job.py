"""All that is known of a run before any weights load. Real and dry runs both start from it."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from padless.batch import Batch, Example
from padless.chat import ChatTokenizer, load_chat_tokenizer
from padless.chat.tokenizer import describe_vocab_mismatch, load_tokenizer
from padless.config import DataConfig, ModelConfig, RunConfig, SamplerConfig
from padless.config.sources import DataSource
from padless.data import (
    BatchSampler,
    DataMix,
    Examples,
    LoadedData,
    MixSampler,
    load_data,
    load_mix,
    make_sampler,
)
from padless.errors import UserError
from padless.kernels.compile import is_worth_compiling
from padless.layout.microbatch import DENSE_LAYOUTS
from padless.layout.plan import Planner
from padless.model.classifier import build_meta_classifier, is_classifier
from padless.model.limits import context_length, why_not_packable
from padless.model.loading import build_meta_model, load_config
from padless.model.memory_estimate import MemoryEstimate
from padless.model.routers import RouterSpec
from padless.model.source import tokenizer_source
from padless.model.validation import validate_model_settings
from padless.run.spec import RecipeSpec

CPU_TOKENS = 512  # enough to reach the matrix units' rate; more costs memory and wins little
CPU_ROOM_TO_SHARE = 2048  # bounds the memory that the default budget adds to one sequence's
CPU_MOST_TOKENS = 4096  # longer sequences run in pieces
CPU_EPISODE_TOKENS = 1024  # an episode's length is unknown, and what it shares is held


@dataclass(frozen=True)
class Job:
    cfg: RunConfig
    needs: RecipeSpec
    model_config: Any
    chat: ChatTokenizer
    parts: dict[str, DataSource]
    data: DataMix
    sampler: BatchSampler
    routers: RouterSpec | None  # None without a balancing loss

    @classmethod
    def prepare(cls, cfg: RunConfig, needs: RecipeSpec) -> "Job":
        model_config, chat = (
            load_config(cfg.model),
            load_chat_tokenizer(tokenizer_source(cfg.model), cfg.data),
        )
        validate_model_settings(cfg, model_config)
        room, new_tokens = _room(cfg, model_config), needs.new_tokens
        if not needs.can_generate:
            build_meta_classifier(
                build_meta_model(cfg.model, model_config).config, cfg.model.trust_remote_code
            )
            if is_classifier(model_config):
                _keep_its_pad(chat, cfg.model.name_or_path, model_config.get_text_config().pad_token_id)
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
        routers = RouterSpec.from_config(cfg.model, model_config, use_config_default=not needs.rollouts)

        def load(data: DataConfig) -> LoadedData:
            return load_data(data, chat, needs.kind, cfg.seed, room - new_tokens, not needs.can_generate)

        data = load_mix(parts := cfg.data_sources, load)
        if not (len(data.train) or cfg.eval_only):
            raise UserError("There is nothing to train on. Give data.path, or pass eval_only=true.")
        sampler = build_sampler(cfg.sampler, parts, data, cfg.train.batch_size)
        job = cls(cfg, needs, model_config, chat, parts, data, sampler, None if cfg.eval_only else routers)
        job.check_evaluation_fits()
        for section, teacher in cfg.teachers.items():
            with _in_the_keys_of(section):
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
        if unlike := describe_vocab_mismatch(self.chat.tokenizer, load_tokenizer(tokenizer_source(teacher))):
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
        return self.needs.generates(self.cfg.eval_only) and not self.cfg.engine.is_remote

    @property
    def longest_generated(self) -> int:
        """That a prompt and its reply can be, in training or in evaluation."""
        lengths = [
            self.max_length if self.parts[name].env.active else examples.lengths.max() + self.eval_new_tokens
            for name, examples in self.evaluated.items()
        ]
        return int(max([self.longest, *lengths]))

    @property
    def evaluated(self) -> dict[str, Examples]:
        """By name. Under `eval_only`, data with nothing held out is itself what the user wants scored."""
        return self.data.sets or (self.data.sources if self.cfg.eval_only else {})

    @property
    def max_turns(self) -> int | None:
        """Of an episode in training. None if no source has an environment."""
        environments = [part.env for part in self.parts.values() if not part.is_eval_set]
        return max((env.max_turns for env in environments if env.active), default=None)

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
        if self.max_turns:  # an episode may fill its room
            return self.room
        return int(self.data.train.lengths.max(initial=0)) + self.needs.new_tokens

    def compiles(self, on_gpu: bool, ranks: int) -> bool:
        """`auto` goes by the whole run and not by what is left of it, so that a resume chooses alike."""
        train, needs = self.cfg.train, self.needs
        if train.compile != "auto" or not (on_gpu and self.steps):
            return train.compile is True
        length = self.data.train.lengths.mean() + needs.new_tokens / 2
        sequences = train.batch_size * needs.group_size * (1 + needs.paired) / train.minibatches
        updates = self.steps * train.minibatches * train.update_epochs
        return is_worth_compiling(self.model_config, updates, float(sequences * length / ranks))

    def footprint(self, dtype: torch.dtype, ranks: int) -> MemoryEstimate:
        footprint = MemoryEstimate.from_config(self.cfg, self.model_config, dtype, ranks, self.generates)
        footprint = replace(footprint, compiled=self.compiles(True, ranks))
        if self.cfg.padding.name in DENSE_LAYOUTS or why_not_packable(self.model_config):
            return footprint
        needs, row = self.needs, self.longest
        if self.max_turns:  # what its template drops from the history comes on top
            row += self.max_turns * needs.new_tokens
            example = needs.group_size * row
        else:
            example = row * (1 + needs.paired) + (needs.group_size - 1) * needs.new_tokens
        # A pair has two sides, a pass may end one group and start the next, and a rank may run one ahead.
        kept = row * (1 + (ranks > 1)) + self.longest * (needs.paired or needs.rollouts)
        return replace(footprint, largest_example=example, prefix_tokens=kept)

    def planner(self, layout: str, ranks: int, gpu_budget: int | None) -> Planner:
        """`gpu_budget` is the default token budget of the run's GPUs, if it has any."""
        microbatch, text = self.cfg.microbatch, self.model_config.get_text_config()
        max_tokens = None if microbatch.size else microbatch.max_tokens or gpu_budget or self._cpu_budget()
        return Planner(
            layout, max_tokens, microbatch.size, microbatch.sort, ranks, text.hidden_size, bool(gpu_budget)
        )

    def parts_in_words(self) -> list[str]:
        """A line for each source and set that has a name."""
        lines = []
        for name in filter(None, self.parts):
            rows, held_out = len(self.data.sources.get(name, ())), len(self.data.sets.get(name, ()))
            words = [f"{rows:,} examples"] * bool(rows) + [f"{held_out:,} held out"] * bool(held_out)
            if rows and self.steps and isinstance(self.sampler, MixSampler):
                share, epochs = self.sampler.shares[name], self.steps / len(self.sampler)
                words.append(
                    f"{share:.1%} of the draws, {share * self.sampler.size * epochs / rows:.2f} passes"
                )
            lines.append(f"{name}: {', '.join(words)}")
        return lines

    def examples(self, batch: int) -> list[Example]:
        """Of the sampler's batch with that number."""
        return [self.data.train[index] for index in self.sampler.batch(batch)]

    def updates(self, batch: Batch, step: int) -> list[list[int]]:
        """The rows of each of a step's updates, from the seed and the step alone. Examples stay whole.

        Episodes without a score are in no update, and so in no denominator.
        """
        kept = ~batch.left_out.numpy()
        train, examples = self.cfg.train, np.unique(np.array(batch.groups)[kept])
        if not (parts := min(train.minibatches, len(examples))):
            return []
        rng = np.random.default_rng([self.cfg.seed, step])
        return [
            np.flatnonzero(np.isin(batch.groups, part) & kept).tolist()
            for _ in range(train.update_epochs)
            for part in np.array_split(rng.permutation(examples), parts)
        ]

    def _cpu_budget(self) -> int:
        if self.max_turns:
            return CPU_EPISODE_TOKENS
        # A budget that one sequence fills would run a long common start forward twice.
        typical = int(np.median(self.data.train.lengths)) if len(self.data.train) else 0
        typical += self.needs.new_tokens
        return int(np.clip(typical + min(2 * typical, CPU_ROOM_TO_SHARE), CPU_TOKENS, CPU_MOST_TOKENS))


def _keep_its_pad(chat: ChatTokenizer, name: str, pad_id: int | None) -> None:
    """A classifier reads the last token that is not its own config's pad."""
    if pad_id is not None:
        chat.pad_id = pad_id
    elif chat.ends_in_pad:
        raise UserError(
            f"{name} scores a dialogue at its last token, which is also the one to pad with. "
            "Give its config.json a pad_token_id that no dialogue ends in."
        )


@contextmanager
def _in_the_keys_of(section: str) -> Iterator[None]:
    """Loading knows only the keys of `model`."""
    try:
        yield
    except UserError as error:
        keys = r"(?<![\w/.-])model\.(?=base|name_or_path|quantize|trust_remote_code)"
        raise UserError(re.sub(keys, f"{section}.", str(error))) from error


def build_sampler(
    cfg: SamplerConfig, parts: dict[str, DataSource], data: DataMix, batch_size: int
) -> BatchSampler:
    if "" in parts or not data.sources:
        return make_sampler(cfg, data.train.lengths, batch_size)
    lengths = {name: examples.lengths for name, examples in data.sources.items()}
    return MixSampler(cfg, lengths, {name: parts[name].weight for name in lengths}, batch_size)


def max_length(cfg: RunConfig, model_config: Any) -> int:
    """An evaluation passes `data.max_length` by as much as its replies may be longer than training's."""
    return _room(cfg, model_config, max((cfg.eval.max_new_tokens or 0) - cfg.rollout.max_new_tokens, 0))


def _room(cfg: RunConfig, model_config: Any, extra: int = 0) -> int:
    wanted = cfg.data.max_length + extra
    return min(wanted, context_length(model_config) or wanted)
