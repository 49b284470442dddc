"""`Job`, the part of a run that needs no model weights. It is not a Slurm or Hydra job.

It holds the config, the tokenizer, the tokenised data, the sampler and the length limits.
"""

import copy
import math
from collections import Counter
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from padless.batch import Batch, Example
from padless.chat.images import TeacherImages
from padless.chat.tokenizer import ChatTokenizer, describe_vocab_mismatch, load_chat_tokenizer, load_tokenizer
from padless.config import DataConfig, GenerateConfig, ModelConfig, RunConfig
from padless.config.defaults import fit_defaults
from padless.config.sources import DataSource
from padless.data.examples import Examples
from padless.data.load import DataMix, Limits, LoadedData, load_data
from padless.data.loader import DataLoader
from padless.data.samplers import BatchSampler, MixSampler
from padless.errors import UserError
from padless.images.processor import ImageProcessor, load_image_processor
from padless.layout.microbatch import DENSE_LAYOUTS
from padless.layout.plan import Planner
from padless.model.classifier import build_meta_classifier, is_classifier
from padless.model.compile import is_worth_compiling
from padless.model.identity import ModelIdentity
from padless.model.limits import bidirectional_layers, context_length, has_vision, why_not_packable
from padless.model.loading import build_meta_model, load_config
from padless.model.memory_estimate import MemoryEstimate
from padless.model.routers import RouterSpec
from padless.model.source import processor_source, tokenizer_source
from padless.model.validation import validate_model_settings
from padless.run.invocation import Invocation
from padless.run.spec import RecipeSpec
from padless.terminal import show_progress

# The default token budget of a microbatch on a CPU.
CPU_MIN_TOKENS = 512  # enough for matmuls to reach their full rate; more costs memory and gains little
CPU_MAX_TOKENS = 4096  # longer sequences are split across microbatches
CPU_MAX_EXTRA_TOKENS = 2048  # on top of one typical sequence, for others that share its prefix
CPU_EPISODE_TOKENS = 1024  # for multi-turn episodes, whose length is not known in advance
CPU_AGENT_TOKENS = 2048  # an agent's episode is longer, and the part that does not fit runs forward twice

TYPICAL_DECODE_ROWS = 512  # replies that the local engine decodes at once on a GPU, when enough are waiting
ROWS_FOR_LABEL_COUNT = 10_000  # sampled from each data source


@dataclass(frozen=True)
class Job:
    """Everything about a run that is known before weights load. A dry run needs nothing else."""

    cfg: RunConfig
    spec: RecipeSpec
    model_config: Any  # transformers' config of the model
    chat: ChatTokenizer
    loader: DataLoader
    routers: RouterSpec | None  # None unless the run has a load-balancing loss
    model_identity: ModelIdentity | None = None  # set once the weights have been fetched and digested

    @property
    def data(self) -> DataMix:
        """The tokenised data: for a short run on a large dataset, the part that has been read so far."""
        return self.loader.mix

    @property
    def sampler(self) -> BatchSampler:
        return self.loader.sampler(self.cfg.train.batch_size)

    @property
    def data_sources(self) -> dict[str, DataSource]:
        """The configs of the training datasets and evaluation sets, by name. A lone dataset is named ""."""
        return self.cfg.data_sources

    @property
    def eval_sets(self) -> dict[str, Examples]:
        """The examples of each evaluation set, by name. Without any, `eval_only` uses the training data."""
        if self.cfg.eval_only and not self.data.sets:
            return self.data.sources
        return self.data.sets

    @property
    def has_images(self) -> bool:
        return self.data.has_images

    @property
    def may_see_images(self) -> bool:
        """Whether the model has vision, and its data or an environment of the user's may show it images."""
        envs = (source.env for source in self.data_sources.values())
        has_own_env = any(env.active and not env.built_in for env in envs)
        return has_vision(self.model_config) and (self.data.may_have_images or has_own_env)

    @property
    def trains_vision(self) -> bool:
        return self.cfg.model.train_vision and not self.cfg.eval_only

    @property
    def loads_tower(self) -> bool:
        """Whether the vision tower loads at the start, and not only if an environment shows an image."""
        return self.has_images or self.trains_vision

    @property
    def num_steps(self) -> int:
        """The run's length. A fraction of an epoch is rounded up to a whole step, as in transformers."""
        train = self.cfg.train
        if train.max_steps is not None:
            return train.max_steps
        return math.ceil(train.epochs * len(self.sampler) * (1 - 1e-12))  # in floats, 1.1 * 50 exceeds 55

    @property
    def generates_locally(self) -> bool:
        """Whether the run generates in its training processes, rather than on a vLLM server or not at all."""
        return self.spec.generates(self.cfg.eval_only) and not self.cfg.engine.is_remote

    @property
    def group_size(self) -> int:
        """The number of completions of each training prompt, or 1 in a recipe that does not generate."""
        return self.cfg.rollout.group_size if self.spec.has_rollouts else 1

    @property
    def temperature(self) -> float:
        """The temperature for computing log-probs: the sampling temperature in RL, and otherwise 1."""
        return self.cfg.rollout.temperature if self.spec.has_rollouts else 1.0

    @property
    def max_new_tokens(self) -> int:
        return self.spec.max_new_tokens(self.cfg)

    @property
    def eval_max_new_tokens(self) -> int:
        """The limit on a held-out completion's length, or 0 in a recipe that does not generate."""
        return (self.cfg.eval.max_new_tokens or self.max_new_tokens) if self.spec.has_rollouts else 0

    @property
    def max_turns(self) -> int | None:
        """The most chat turns that a training episode may have, or None if no dataset has an environment."""
        envs = [source.env for source in self.data_sources.values() if not source.is_eval_set]
        return max((env.max_turns for env in envs if env.active), default=None)

    @property
    def train_max_length(self) -> int:
        """The limit on a training sequence's length, in tokens."""
        return max_training_length(self.cfg, self.model_config)

    @property
    def max_length(self) -> int:
        """The limit on any sequence's length, in tokens. Evaluation may be allowed more than training."""
        if self.spec.has_rollouts:
            return max_generation_length(self.cfg, self.model_config)
        return self.train_max_length

    @property
    def longest_train_sequence(self) -> int:
        """The most tokens that a training sequence can reach on this data, with its completion."""
        if self.max_turns:  # an episode can grow until it meets the limit
            return self.train_max_length
        return int(self.data.train.lengths.max(initial=0)) + self.max_new_tokens

    @property
    def longest_sequence(self) -> int:
        """The most tokens that any sequence can reach on this data, in training or in evaluation."""
        lengths = [self.longest_train_sequence]
        for name, examples in self.eval_sets.items():
            if self.data_sources[name].env.active:
                lengths.append(self.max_length)
            else:
                lengths.append(int(examples.lengths.max()) + self.eval_max_new_tokens)
        return max(lengths)

    def batch_examples(self, batch_index: int) -> list[Example]:
        """Return the examples of the sampler's batch with that index, counted from 0 across epochs."""
        return self.loader.batch(batch_index, self.cfg.train.batch_size)

    def split_into_updates(self, batch: Batch, step: int) -> list[list[int]]:
        """Return the batch's row indices for each optimizer update in a step, in a seeded random order.

        All rows of an example, such as a prompt's completions, go into the same update. Episodes without a
        reward are left out, so they do not count in the loss's normalisation.
        """
        train, is_scored = self.cfg.train, ~batch.left_out.numpy()
        groups = np.unique(np.array(batch.groups)[is_scored])
        num_minibatches = min(train.minibatches, len(groups))
        if not num_minibatches:
            return []
        rng = np.random.default_rng([self.cfg.seed, step])
        return [
            np.flatnonzero(np.isin(batch.groups, minibatch_groups) & is_scored).tolist()
            for _ in range(train.update_epochs)
            for minibatch_groups in np.array_split(rng.permutation(groups), num_minibatches)
        ]

    def should_compile(self, on_gpu: bool, world_size: int) -> bool:
        """Return whether to use `torch.compile`. `train.compile=auto` does if the run is long enough.

        The run's length is its total number of steps, not those left, so a resumed run makes the same choice.
        """
        train = self.cfg.train
        if train.compile != "auto":
            return train.compile is True
        if on_gpu and isinstance(self.cfg, GenerateConfig) and self.generates_locally:
            rows = sum(len(examples.lengths[: self.cfg.max_rows]) for examples in self.data.sources.values())
            num_tokens = rows * self.group_size * self.max_new_tokens / 2 / world_size
            return is_worth_compiling(self.model_config, 0, 0, num_tokens / TYPICAL_DECODE_ROWS)
        if not (on_gpu and self.num_steps):
            return False
        mean_length = self.data.train.lengths.mean() + self.max_new_tokens / 2
        per_example = 2 if self.spec.paired else self.group_size
        sequences_per_update = train.batch_size * per_example / train.minibatches
        num_updates = self.num_steps * train.minibatches * train.update_epochs
        tokens_per_rank = float(sequences_per_update * mean_length / world_size)
        decode_steps = self.num_steps * self.max_new_tokens / 2 if self.generates_locally else 0
        return is_worth_compiling(self.model_config, num_updates, tokens_per_rank, decode_steps)

    def estimate_memory(self, dtype: torch.dtype, world_size: int) -> MemoryEstimate:
        """Estimate what the run keeps on each GPU, from the model's config and the data's lengths."""
        estimate = MemoryEstimate.from_config(
            self.cfg, self.model_config, dtype, world_size, self.generates_locally, self.loads_tower
        )
        estimate = replace(estimate, compiled=self.should_compile(True, world_size))
        if self.cfg.padding.name in DENSE_LAYOUTS or why_not_packable(self.model_config):
            return estimate

        row_tokens = self.longest_train_sequence
        if self.max_turns:
            row_tokens += self.max_turns * self.max_new_tokens  # a chat template may drop earlier replies
            example_tokens = self.group_size * row_tokens
        elif self.spec.paired:
            example_tokens = 2 * row_tokens
        else:
            example_tokens = row_tokens + (self.group_size - 1) * self.max_new_tokens

        prefix_tokens = row_tokens
        if world_size > 1:  # a rank may compute its next prefix early, to keep in step with the others
            prefix_tokens += row_tokens
        if self.spec.paired or self.spec.has_rollouts:  # a pair's other side, or the next group's prompt
            prefix_tokens += self.longest_train_sequence
        return replace(estimate, largest_example=example_tokens, prefix_tokens=prefix_tokens)

    def build_planner(self, layout: str, world_size: int, gpu_budget: int | None) -> Planner:
        """Return the microbatch planner. `gpu_budget` is the GPUs' default token budget, or None on a CPU."""
        microbatch = self.cfg.microbatch
        max_tokens = None if microbatch.size else microbatch.max_tokens or gpu_budget or self._cpu_budget()
        hidden_size = self.model_config.get_text_config().hidden_size
        return Planner(
            layout,
            max_tokens,
            microbatch.size,
            microbatch.sort,
            world_size,
            hidden_size,
            bool(gpu_budget),
            whole_images=bool(bidirectional_layers(self.model_config)),
        )

    def validate_teacher(self, teacher: ModelConfig) -> None:
        """Raise unless the teacher is a language model with the student's tokenizer and enough context."""
        config, name = load_config(teacher), teacher.name_or_path
        if is_classifier(config):
            raise UserError(f"The teacher {name} is a classifier, not a language model.")
        tokenizer = load_tokenizer(tokenizer_source(teacher))
        if mismatch := describe_vocab_mismatch(self.chat.tokenizer, tokenizer):
            raise UserError(
                f"The teacher {name} has a different tokenizer from {self.cfg.model.name_or_path}: "
                f"{mismatch}. Use a teacher from the student's model family, or train on text that the "
                "teacher wrote with sft.py."
            )
        if self.has_images and not has_vision(config):
            raise UserError(f"The data has images, which the text-only teacher {name} cannot see.")
        context = context_length(config)
        if context and context < self.longest_sequence:
            raise UserError(
                f"The teacher {name} has a context of {context:,} tokens, but a sequence may have "
                f"{self.longest_sequence:,}. Set data.max_length={context}."
            )

    def teacher_chat(self, teacher: ModelConfig) -> ChatTokenizer:
        """Return the student's tokenizer and chat template, with the teacher's image processor."""
        chat = copy.copy(self.chat)
        load = partial(_load_processor, teacher, chat.tokenizer, dict(self.cfg.data.image_kwargs))
        chat.images = TeacherImages(self.chat.images, load)
        return chat

    def _cpu_budget(self) -> int:
        if self.max_turns:
            has_agent = any(source.env.name == "agent" for source in self.data_sources.values())
            return CPU_AGENT_TOKENS if has_agent else CPU_EPISODE_TOKENS
        typical_length = int(np.median(self.data.train.lengths)) if len(self.data.train) else 0
        typical_length += self.max_new_tokens
        # Leave room beyond one sequence. Otherwise sequences that share a long prefix would fall into
        # separate microbatches, and the prefix would run forward twice.
        budget = typical_length + min(2 * typical_length, CPU_MAX_EXTRA_TOKENS)
        return int(np.clip(budget, CPU_MIN_TOKENS, CPU_MAX_TOKENS))


def prepare_job(cfg: RunConfig, spec: RecipeSpec) -> Job:
    """Load the model's config and tokenizer, tokenise the data, and check them against the run's config."""
    folder = Path(cfg.model.name_or_path)
    if (folder / "run.json").is_file() and not any(folder.glob("*config.json")):
        raise UserError(
            f"{folder} is a run's folder. Set model.name_or_path to its model/ or adapter/, or to a folder "
            "that `padless export` made from one of its checkpoints."
        )
    with show_progress(f"Loading the config and tokenizer of {cfg.model.name_or_path}"):
        model_config = load_config(cfg.model)
        if cfg.data.source == "shapes" and model_config.model_type in ("idefics3", "smolvlm"):
            # Their processors would enlarge each small picture into 17 tiles. Others have no such setting.
            cfg.data.image_kwargs.setdefault("do_image_splitting", False)
        chat = load_chat_tokenizer(tokenizer_source(cfg.model), cfg.data, partial(_load_processor, cfg.model))
    validate_model_settings(cfg, model_config)
    if not spec.can_generate:
        _prepare_for_reward_model(cfg.model, model_config, chat)
    elif is_classifier(model_config):
        raise UserError(
            f"{cfg.model.name_or_path} is a classifier, not a language model. To use it as a reward model, "
            "set reward=model with reward.name_or_path."
        )

    max_length = max_training_length(cfg, model_config)
    max_new_tokens = spec.max_new_tokens(cfg)
    if max_new_tokens >= max_length:
        raise UserError(
            f"rollout.max_new_tokens={max_new_tokens} leaves no room for a prompt in "
            f"{max_length} tokens, the lesser of data.max_length and the model's context."
        )
    routers = RouterSpec.from_config(cfg.model, model_config, use_config_default=not spec.has_rollouts)

    def load(data: DataConfig, limits: Limits) -> LoadedData:
        room, scored = max_length - max_new_tokens, not spec.can_generate
        return load_data(data, chat, spec.kind, cfg.seed, room, scored, limits)

    loader = DataLoader(cfg, load)
    if not (len(loader.mix.train) or cfg.eval_only):
        raise UserError("There is nothing to train on. Give data.path, or pass eval_only=true.")
    job = Job(cfg, spec, model_config, chat, loader, routers)

    # Raise instead of dropping long prompts, so that eval.max_new_tokens never changes which rows are used.
    if (excess := job.longest_sequence - job.max_length) > 0:
        raise UserError(
            f"The longest held-out prompt and eval.max_new_tokens={job.eval_max_new_tokens} do not fit the "
            f"model's context of {job.max_length:,} tokens. Lower eval.max_new_tokens to "
            f"{job.eval_max_new_tokens - excess}."
        )
    for teacher in cfg.teachers.values():
        job.validate_teacher(teacher)
    if job.trains_vision and not job.may_see_images:
        raise UserError("model.train_vision=true has nothing to train on, because the data has no images.")
    return job


def _load_processor(source: ModelConfig, tokenizer: Any, kwargs: dict[str, Any]) -> ImageProcessor:
    return load_image_processor(processor_source(source), tokenizer, kwargs, load_config(source))


def max_training_length(cfg: RunConfig, model_config: Any) -> int:
    """Return `data.max_length`, or the model's context length if that is shorter."""
    return min(cfg.data.max_length, context_length(model_config) or cfg.data.max_length)


def max_generation_length(cfg: RunConfig, model_config: Any) -> int:
    """Return the token limit on a prompt plus its completion, in training or in evaluation.

    It is `data.max_length`, plus however much `eval.max_new_tokens` exceeds `rollout.max_new_tokens`, up to
    the model's context length.
    """
    extra_tokens = max((cfg.eval.max_new_tokens or 0) - cfg.rollout.max_new_tokens, 0)
    wanted = cfg.data.max_length + extra_tokens
    return min(wanted, context_length(model_config) or wanted)


def fit_defaults_to_data(job: Job, invocation: Invocation) -> Job:
    """Adapt config defaults, such as the batch size, to the loaded data, and return the job."""
    cfg = job.cfg
    num_rows = None if cfg.eval_only else job.sampler.size
    count_labels = partial(_label_frequencies, job) if job.spec.kind == "labelled" else None
    job.data.notes.extend(fit_defaults(cfg, invocation.config, invocation.unset_keys, num_rows, count_labels))
    return job


def _label_frequencies(job: Job) -> tuple[float, float]:
    """Return the mean numbers of true and of false labels in a training example, estimated from a sample."""
    true = false = 0.0
    for name, examples in job.data.sources.items():
        rows = np.random.default_rng(0).permutation(len(examples))[:ROWS_FOR_LABEL_COUNT].tolist()
        counts = Counter(label for row in rows for label in examples[row].row["labels"])
        share = job.sampler.shares[name] if isinstance(job.sampler, MixSampler) else 1
        true += share * counts[True] / len(rows)
        false += share * counts[False] / len(rows)
    return true, false


def _prepare_for_reward_model(source: ModelConfig, model_config: Any, chat: ChatTokenizer) -> None:
    """Raise if the model's family has no sequence classifier, and adopt a stored classifier's pad token.

    transformers' classifiers score the last token that is not their config's `pad_token_id`.
    """
    build_meta_classifier(build_meta_model(source, model_config).config, source.trust_remote_code)
    if not is_classifier(model_config):
        return
    pad_id = model_config.get_text_config().pad_token_id
    if pad_id is not None:
        chat.pad_id = pad_id
    elif chat.ends_in_pad:
        raise UserError(
            f"{source.name_or_path} scores a dialogue at its last non-padding token, but its dialogues end "
            "in the tokenizer's pad token. Give its config.json a pad_token_id that no dialogue ends in."
        )
