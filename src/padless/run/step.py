"""One training step as a recipe sees it: its examples, its updates and its metrics."""

from __future__ import annotations

import zlib
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from padless.batch import Batch, Episode, Example
from padless.errors import UserError
from padless.layout.padding_stats import PaddingStats
from padless.losses.reduction import Mean, sum_metrics

if TYPE_CHECKING:  # recipes import this module before a run prints anything, so it must load quickly
    from padless.learner import Update
    from padless.parallel.ranks import Ranks
    from padless.run.job import Job


class Step:
    """One step of `for step in run.steps()`: a batch of examples, and the metrics logged about it.

    `number` counts from 1. A step may make several optimizer updates.
    """

    def __init__(self, job: Job, number: int, batches_drawn: int, ranks: Ranks) -> None:
        self._job, self.number, self._ranks = job, number, ranks
        self._first_batch_index = self.batches_drawn = batches_drawn
        self._means: dict[str, Mean] = {}
        self.padding = PaddingStats()
        self.samples: list[dict[str, Any]] = []  # rows for samples.jsonl, on the main rank
        self.scored_groups: list[list[tuple[Episode, float]]] = []  # episodes with a score, and that score
        self.batch: Batch | None = None  # the last one that was passed to `updates`
        self.updates_planned = 0
        self._draws: list[list[Example]] = []  # the sampler's batches
        self._examples = self.draw()
        self._rolled_out: list[list[Example]] = []  # the examples of each `run.rollout`
        self._has_new_examples = True  # `run.rollout` has not used `examples` since they were set

    @property
    def examples(self) -> list[Example]:
        """The step's examples: the sampler's batch, unless the recipe assigns its own, on every rank."""
        return self._examples

    @examples.setter
    def examples(self, chosen: Iterable[Example]) -> None:
        examples = list(chosen)
        if wrong := [type(example).__name__ for example in examples if not isinstance(example, Example)]:
            raise TypeError(f"step.examples takes examples, such as run.dataset[position], not {wrong[0]}.")
        if self._ranks.size > 1 and len(set(self._ranks.gather(_checksum(examples)))) > 1:
            raise UserError(
                f"The ranks chose different examples for step {self.number}, but each must hold the whole "
                "batch. Draw from the global generator of torch, NumPy or `random`, which padless seeds "
                "alike on every rank at the start of each step."
            )
        self._examples, self._has_new_examples = examples, True

    @property
    def key(self) -> tuple[int, ...]:
        """The random seed for `run.generator.generate`. It changes with each step and each `draw()`."""
        key = self._job.cfg.seed, self.number, self.batches_drawn - self._first_batch_index
        # With `engine.max_staleness`, `run.rollout` has already used this seed, so extend it to differ.
        return (*key, 0) if self._job.cfg.engine.max_staleness else key

    def draw(self) -> list[Example]:
        """Return the sampler's next batch of examples, for a step that needs more than `step.examples`."""
        examples = self._job.batch_examples(self.batches_drawn)
        self.batches_drawn += 1
        self._draws.append(list(examples))
        return examples

    def updates(self, batch: Batch) -> list[list[int]]:
        """Split a batch into minibatches, and return the row indices for each optimizer update.

        There are `train.minibatches` updates in each of the `train.update_epochs` passes over the batch.
        """
        updates = self._job.split_into_updates(batch, self.number)
        self.batch = batch
        self.updates_planned += len(updates)
        return updates

    def log(self, figures: Mapping[str, float | Mean]) -> None:
        """Add metrics to the step's line in the logs. One that is logged several times is averaged."""
        means = {name: x if isinstance(x, Mean) else Mean(x, 1) for name, x in figures.items()}
        self._means = sum_metrics([self._means, means])

    def log_update(self, update: Update, section: str = "train") -> None:
        """Log an update's metrics as `<section>/<name>`. Only `train` updates count towards `padding/*`."""
        self.log({f"{section}/{name}": value for name, value in update.metrics.items()})
        if section == "train":
            self.padding += update.padding

    def metrics(self) -> dict[str, float]:
        """Return all that has been logged in the step so far."""
        metrics = self._mix_shares() | {name: float(mean) for name, mean in self._means.items()}
        # The loss function reports this gap, but it describes the generation engine, so log it under
        # rollout/.
        if "train/logprob_gap" in metrics:
            metrics["rollout/logprob_gap"] = metrics.pop("train/logprob_gap")
        return metrics | self.padding.metrics()

    @property
    def has_rollout(self) -> bool:
        """Whether `run.rollout` has been called in this step."""
        return bool(self._rolled_out)

    @property
    def has_logged(self) -> bool:
        """Whether the recipe has added to the step's metrics."""
        return bool(self._means)

    @property
    def examples_were_changed(self) -> bool:
        """Whether the recipe has edited or replaced `examples`."""
        return self.examples != self._draws[0]

    def next_rollout_batch(self) -> tuple[int, list[Example]]:
        """Return the index and examples of the batch that `run.rollout` uses next.

        That is `step.examples`, or the sampler's next batch if those have been used since they were set.
        """
        if self._has_new_examples:
            index, examples = self._first_batch_index, self.examples
        else:
            index, examples = self.batches_drawn, self.draw()
        if not examples:
            raise UserError(f"step.examples is empty in step {self.number}, so there is nothing to generate.")
        self._has_new_examples = False
        self._rolled_out.append(list(examples))
        return index, examples

    def _mix_shares(self) -> dict[str, float]:
        """Return each named dataset's share of the examples that the step drew, or that the recipe chose."""
        batches = (self._rolled_out or [self.examples]) if self.examples_were_changed else self._draws
        counts = Counter(example.source for examples in batches for example in examples)
        named_sources = filter(None, self._job.data.sources if counts else ())
        return {f"mix/{name}/share": counts[name] / counts.total() for name in named_sources}


def _checksum(examples: list[Example]) -> tuple[tuple[str, int, int], ...]:
    return tuple(
        (example.source, example.index, zlib.crc32(b"".join(s.tokens.tobytes() for s in example.sequences)))
        for example in examples
    )
