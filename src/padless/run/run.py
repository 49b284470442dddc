"""The `run` object that a recipe is given."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from padless.batch import Batch, Example
from padless.errors import UserError

if TYPE_CHECKING:  # recipes import this module before a run prints anything, so it must load quickly
    from padless.config import RunConfig
    from padless.data.examples import ConcatExamples, Examples
    from padless.data.replies import ReplyTokeniser
    from padless.learner import Learner
    from padless.logging.logger import Logger
    from padless.parallel.ranks import Ranks
    from padless.rollout import Rollout
    from padless.rollout.generator import RolloutGenerator
    from padless.run.evaluation import BatchMetricFn, ExamplesMetricFn
    from padless.run.generate import ChooseFn, SampleWriter
    from padless.run.job import Job
    from padless.run.models import Models
    from padless.run.rollouts import RolloutManager
    from padless.run.state import TrainState
    from padless.run.step import Step


@dataclass
class Run:
    """The object with which a recipe loops over the training steps, generates, scores and gets its models.

    `build_run` creates it.
    """

    job: Job
    ranks: Ranks
    logger: Logger
    models: Models
    rollouts: RolloutManager
    progress: TrainState
    loop: Callable[[ExamplesMetricFn | None, BatchMetricFn | None], Iterator[Step]]
    _state: dict[str, Any]
    writer: SampleWriter | None = None  # under `padless generate`

    @property
    def cfg(self) -> RunConfig:
        return self.job.cfg

    @property
    def state(self) -> dict[str, Any]:
        """A dict of JSON values and tensors that checkpoints keep. A resumed run has it from the start.

        Give it first values with `run.state.setdefault(key, value)`. It must be the same on every rank.
        """
        return self._state

    @property
    def evaluation(self) -> dict[str, float]:
        """The latest held-out metrics, such as `eval/reward`, and their `step`. Empty until there are any."""
        return self.progress.latest_evaluation(self.job)

    @property
    def dataset(self) -> TrainingExamples:
        """All training examples, by position, from which a recipe can choose `step.examples`."""
        for source in self.job.data_sources.values():
            if source.data.streaming and not source.is_eval_set:
                raise UserError(
                    f"run.dataset would read the whole stream. Set {source.data.key('streaming')}=false, or "
                    "choose among the examples of step.examples and step.draw()."
                )
        self.job.loader.read_all()
        return TrainingExamples(self.job.data.train)

    @property
    def last_step(self) -> int:
        """The number of the step at which the run will end."""
        return self.progress.last_step(self.job)

    @property
    def policy(self) -> Learner:
        """The model that the recipe trains. In a reward-modelling recipe, this is the reward model."""
        return self.models.policy

    @property
    def generator(self) -> RolloutGenerator:
        """The object that generates episodes for any list of examples.

        Call it as `run.generator.generate(examples, step.key)`, where `step.key` is the step's random seed.
        """
        return self.rollouts.generator

    def steps(
        self, evaluate: ExamplesMetricFn | None = None, evaluate_batch: BatchMetricFn | None = None
    ) -> Iterator[Step]:
        """Yield the remaining steps, and evaluate, log and save checkpoints between them.

        `evaluate` computes metrics from a list of held-out examples. `evaluate_batch` computes them from a
        `Batch`: the held-out replies or, in a recipe that generates, the completions sampled for evaluation.
        With neither, SFT data is evaluated by its loss, and preference pairs by how often the chosen reply
        wins. A recipe that generates always has its held-out rewards logged too.
        """
        return self.loop(evaluate, evaluate_batch)

    def rollout(self, step: Step) -> Rollout:
        """Generate a group of episodes for each of `step.examples`.

        A further call in the same step uses the sampler's next batch, unless the recipe has set
        `step.examples` again. With `engine.max_staleness=n`, the episodes may be from up to n steps earlier.
        """
        return self.rollouts.next_rollout(step, self.last_step)

    def reward(self, step: Step, rollout: Rollout) -> Tensor:
        """Return the `[prompts, group_size]` rewards of a batch of episodes, and log metrics and samples.

        An episode without a score gets NaN. `rollout.loss_mask` and `step.updates` then leave it out, unless
        the recipe declares `from_rewards=False`.
        """
        return self.rollouts.score_for_training(rollout, step)

    def reply_batch(self, examples: list[Example], column: str = "answer") -> Batch:
        """Under `reads="prompts"`, return a batch of the examples' prompts followed by a column's replies.

        The tokens and the loss mask are those of SFT, and log-probs are at temperature 1. An example whose
        reply is empty, or too long for `data.max_length`, gets no row.
        """
        return self._replies.batch(examples, column)

    @cached_property
    def _replies(self) -> ReplyTokeniser:
        from padless.data.replies import ReplyTokeniser  # slow to import

        job = self.job
        return ReplyTokeniser(job.data_sources, job.chat, job.train_max_length, self.logger.console.say)

    def write_samples(self, choose: ChooseFn) -> None:
        """Generate for every row of the data, and write the samples to `cfg.output`. See `generate.py`.

        `choose` gets one row's samples as lines of that file, on the main rank, and returns those to write.
        """
        assert self.writer, "This needs a recipe whose schema is a GenerateConfig."
        self.writer.generate(self.models, self.rollouts, choose)

    def remembered(self, name: str, frozen: Learner) -> CachedScores:
        """Wrap a frozen model so that it scores each example only once. Checkpoints store the scores.

        A moving reference scores an example again after each move.
        """
        for reference in self.models.moving.values():
            if frozen is reference:
                # Under its own name, since a branch may go on with a fixed reference, or the other way round.
                reference.score_caches.append(self.progress.remembered.setdefault(f"moving {name}", {}))
                return CachedScores(frozen, reference.score_caches[-1])
        return CachedScores(frozen, self.progress.remembered.setdefault(name, {}))


class TrainingExamples(Sequence[Example]):
    """The training data as a read-only list. An example is read from the disk when it is asked for."""

    def __init__(self, examples: Examples | ConcatExamples) -> None:
        self._examples = examples

    def __len__(self) -> int:
        return len(self._examples)

    def __getitem__(self, position: Any) -> Any:
        if isinstance(position, slice):
            return [self._examples[index] for index in range(len(self))[position]]
        return self._examples[position]

    @property
    def lengths(self) -> Tensor:
        """`[examples]`: the number of tokens in each example's longest sequence."""
        return torch.tensor(self._examples.lengths)


@dataclass(frozen=True)
class CachedScores:
    """Wraps a frozen model, and caches its log-probs so that each example is computed only once."""

    model: Learner
    logprobs: dict[str, list[float]]  # by the example's digest: one sum for each of its sequences

    def __call__(self, examples: list[Example]) -> Tensor:
        """Return the summed log-prob of each sequence's supervised tokens, `[sequences]`."""
        digests = [_digest_example(example) for example in examples]
        new = {digest: example for digest, example in zip(digests, examples) if digest not in self.logprobs}
        if new:
            batch = Batch.of_examples(new.values(), paired=all(len(e.sequences) == 2 for e in new.values()))
            sums = iter(self.model.score(batch).where(batch.loss_mask, 0).sum(-1).tolist())
            for digest, example in new.items():
                self.logprobs[digest] = [next(sums) for _ in example.sequences]
        return torch.tensor([logprob for digest in digests for logprob in self.logprobs[digest]])


def _digest_example(example: Example) -> str:
    """Hash an example's tokens, for use as a cache key. Its index could change when a run is resumed."""
    contents = [
        (seq.tokens.tolist(), seq.prompt_length, None if seq.loss_mask is None else seq.loss_mask.tolist())
        for seq in example.sequences
    ]
    return hashlib.blake2b(repr(contents).encode(), digest_size=12).hexdigest()
