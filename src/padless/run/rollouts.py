"""Connects a run to its inference engine and rewards. The episodes themselves are run by `rollout/`.

This module builds the episode generators on the local engine or on vLLM servers, and uses them to generate
and score each step's episodes.
"""

import hashlib
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import cached_property, partial
from math import isnan
from pathlib import Path

import numpy as np
from torch import Tensor

from padless.batch import Batch, Sequence
from padless.config.sources import errors_in_source
from padless.engines.interface import SamplingFilter
from padless.errors import UserError
from padless.learner import Learner
from padless.logging.logger import Logger
from padless.logging.thumbnails import describe_images
from padless.model.identity import base_identity, identify_model
from padless.rollout import Rollout
from padless.rollout.episode import EnvSpec
from padless.rollout.failures import MIN_EPISODES_TO_STOP, FailureLimit
from padless.rollout.generator import RolloutGenerator
from padless.rollout.scoring import ScoredRollout, merge_sources
from padless.run.invocation import Invocation
from padless.run.job import Job
from padless.run.models import Models
from padless.run.rewards_and_envs import RewardsAndEnv
from padless.run.rl_checks import require_room_to_reason
from padless.run.state import TrainState
from padless.run.step import Step


class RolloutManager:
    """Generates batches of episodes with the policy, and scores each episode with its own dataset's rewards.

    The generators are built on first use, so a recipe that never generates pays nothing for them.
    """

    def __init__(
        self, job: Job, rewards_and_envs: dict[str, RewardsAndEnv], models: Models, unset_keys: frozenset[str]
    ) -> None:
        self.job, self.cfg, self._models = job, job.cfg, models
        self.rewards_and_envs = rewards_and_envs  # by the name of the dataset
        self._has_default_limit = "rollout.max_new_tokens" in unset_keys
        # How many samples each (seed, example) has had in this step, so that a repeated call gives new ones.
        self.sample_counts: Counter[tuple[int | str, ...]] = Counter()
        self._failure_limits = {
            name: FailureLimit(each.source.env) for name, each in rewards_and_envs.items()
        }
        self.failure_streaks: dict[str, int] = {}  # `TrainState.failure_streaks`, with the current step's
        self._prefetched: dict[int, Callable[[], Rollout]] = {}  # by batch index: a call that waits for it

    @cached_property
    def generator(self) -> RolloutGenerator:
        """The `RolloutGenerator` that samples episodes for training."""
        # Environment objects cannot move between ranks. So if a reward function inspects those of all of a
        # prompt's episodes together, the episodes must run on one rank.
        needs_whole_groups = any(
            entry.env_spec and entry.rewards.sees_groups and entry.rewards.reads_instances
            for entry in self.rewards_and_envs.values()
        )
        return RolloutGenerator(
            self._models.engine,
            self._models.ranks,
            self.job.chat,
            self.cfg.rollout,
            self._env_specs(self.job.train_max_length),
            splits_groups=not needs_whole_groups,
            sample_counts=self.sample_counts,
            prepare_images=self._models.image_features.prepare_generation,
        )

    @cached_property
    def eval_generator(self) -> RolloutGenerator:
        """The `RolloutGenerator` for evaluation, with the token limit, top-k and top-p of `cfg.eval`."""
        return replace(
            self.generator,
            cfg=replace(self.cfg.rollout, max_new_tokens=self.job.eval_max_new_tokens),
            env_specs=self._env_specs(self.job.max_length),
            sampling_filter=SamplingFilter(self.cfg.eval.top_k or 0, self.cfg.eval.top_p or 1.0),
            sample_counts=None,
        )

    def next_rollout(self, step: Step, last_step: int) -> Rollout:
        """Return the episodes generated for the step's next batch of prompts.

        With `engine.max_staleness=n`, also start the next n batches' episodes, to run while this step trains.
        Each step uses at least one batch, so those are at most n steps stale. Checkpoints do not store them,
        so a resume generates them again.
        """
        max_staleness = self.cfg.engine.max_staleness
        current, examples = step.next_rollout_batch()
        if not max_staleness:
            return self.generator.generate(examples, step.key)
        if step.examples_were_changed:
            raise UserError(
                "With engine.max_staleness, a step's episodes are started during an earlier step, so the "
                "recipe cannot change step.examples. Set engine.max_staleness=0."
            )
        # Drop the prefetched rollouts of batches that the recipe has since consumed with `step.draw()`.
        self._prefetched = {index: wait for index, wait in self._prefetched.items() if index >= current}
        for index in range(current, current + min(max_staleness, last_step - step.number) + 1):
            if index not in self._prefetched:
                key = self.cfg.seed, index + 1, 1  # `Step.key`, if every step draws one batch
                self._prefetched[index] = self.generator.start(self.job.batch_examples(index), key)
        return self._prefetched.pop(current)()

    def score(self, rollout: Rollout, steps_done: int, held_out: bool = False) -> dict[str, ScoredRollout]:
        """Score each dataset's episodes with that dataset's rewards. All ranks must call it."""
        by_source = rollout.by_source()
        if not by_source.keys() <= self.rewards_and_envs.keys():
            raise UserError(
                "The recipe has made an example with no source (the name of its dataset in the mix), so no "
                "reward applies to it. Copy an existing example with dataclasses.replace, or set its "
                "`source`."
            )
        job, cfg = self.job, self.cfg
        self._check_failures(rollout, held_out)
        has_default_limit = self._has_default_limit and not (held_out and cfg.eval.max_new_tokens)
        if has_default_limit and not steps_done and job.spec.needs_reward:
            require_room_to_reason(rollout, job.chat, cfg.rollout.max_new_tokens, self._models.ranks)
        return {
            name: self.rewards_and_envs[name].score(part, steps_done, held_out)
            for name, part in by_source.items()
        }

    def score_for_training(self, rollout: Rollout, step: Step) -> Tensor:
        """Return the rewards, `[prompts, group_size]`, log them to the step, and mark unscored episodes."""
        scored = merge_sources(rollout, self.score(rollout, steps_done=step.number - 1))
        if self.job.spec.needs_reward:
            for episode, total in zip(rollout.episodes, scored.totals):
                episode.unscored = isnan(total)
        step.log(scored.metrics)
        step.samples += describe_images(scored.samples_at(step.number), self.job.chat.images.store)
        totals = iter(scored.totals)
        for group in rollout.groups:
            step.scored_groups.append([pair for pair in zip(group, totals) if not isnan(pair[1])])
        return scored.rewards

    def check_tools(self, is_only_step: bool = False) -> None:
        """Raise if an environment's tool keeps failing. All ranks call it after each step."""
        for entry in self.rewards_and_envs.values():
            entry.check_tools(is_only_step)

    def _check_failures(self, rollout: Rollout, held_out: bool) -> None:
        """Raise if too many of a dataset's episodes have failed. Each evaluation is judged by itself."""
        streaks = {} if held_out else self.failure_streaks
        full_batch = len(rollout.episodes) if held_out else self.cfg.train.batch_size * len(rollout.groups[0])
        for name, part in rollout.by_source().items():
            with errors_in_source(self.rewards_and_envs[name].source):
                streak = self._failure_limits[name].check(
                    part.episodes,
                    self._models.ranks,
                    streaks.pop(name, 0),
                    min(MIN_EPISODES_TO_STOP, full_batch),
                )
            if streak:
                streaks[name] = streak

    def _env_specs(self, max_length: int) -> dict[str, EnvSpec | None]:
        return {
            name: replace(entry.env_spec, max_length=max_length) if entry.env_spec else None
            for name, entry in self.rewards_and_envs.items()
        }


@contextmanager
def connect_to_vllm(
    job: Job, models: Models, invocation: Invocation, state: TrainState, logger: Logger
) -> Iterator[None]:
    """Check the vLLM servers against the policy, and set `models.vllm`. All ranks must call it.

    Call it before a checkpoint is loaded, because a fresh server holds the starting model's weights.
    """
    # Import late: these load aiohttp, which is slow, and only engine=vllm needs them.
    from padless.engines.vllm.checks import ServerRequirements, build_image_probe
    from padless.engines.vllm.engine import VllmEngine

    cfg, policy = models.cfg, models.policy
    identity = models.job.model_identity or identify_model(cfg.model)
    base = base_identity(identity)
    vocab_size = len(policy.weights.module.model.get_input_embeddings().weight)
    expected = ServerRequirements.from_model(
        base, job.longest_sequence, job.chat, cfg.rollout.stop, vocab_size
    )
    image_probe = build_image_probe(job.chat, job.longest_sequence) if job.loads_tower else None
    if policy.weights.tower:  # so that every update shows whether its weights have arrived
        expected = replace(expected, image_probe=image_probe)
    score_probe = partial(probe_logprobs, policy, expected.probe, expected.image_probe)

    # The name is derived from the run's folder, so a resume cleans up its own old weights and no other run's.
    run_folder = invocation.folder.resolve()
    name = f"weights_for_vllm_{hashlib.sha256(bytes(run_folder)).hexdigest()[:8]}"
    folder = Path(cfg.engine.folder or run_folder).expanduser().resolve() / name

    with (
        invocation.stop_on_signals(models.ranks),  # so that the folder is removed after a signal too
        closing(VllmEngine(cfg, policy.weights, expected, score_probe, lambda: state.step, folder)) as engine,
    ):
        engine.connect(can_hold_start=base is identity and not cfg.model.quantize, say=logger.console.say)
        if image_probe and not expected.image_probe:
            engine.check_images(image_probe, _reply_logprobs(policy, image_probe))
        if engine.why_no_adapter:
            models.checks.refused["sending an adapter"] = engine.why_no_adapter
        models.vllm = engine
        yield


def probe_logprobs(policy: Learner, ids: list[int], image_probe: Sequence | None = None) -> list[float]:
    """Return the policy's log-probs of `ids[1:]`, and then those of the reply in any `image_probe`.

    They are at temperature 1, which is how vLLM scores a prompt.
    """
    logprobs = _reply_logprobs(policy, Sequence(np.array(ids, np.int64), prompt_length=1, temperature=1.0))
    return logprobs + (_reply_logprobs(policy, image_probe) if image_probe else [])


def _reply_logprobs(policy: Learner, sequence: Sequence) -> list[float]:
    return policy.score(Batch.of([[sequence]]))[0].tolist()
