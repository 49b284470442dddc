"""One training step as a recipe sees it: its examples, its updates and its metrics."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from padless.batch import Batch, Example
from padless.layout.padding_stats import PaddingStats
from padless.losses.reduction import Mean, sum_metrics

if TYPE_CHECKING:  # recipes import this module before a run prints anything, so it must load quickly
    from padless.learner import Update
    from padless.run.job import Job


class Step:
    """One step of `for step in run.steps()`: a batch of examples, and the metrics logged about it.

    `number` counts from 1, and `examples` is the sampler's batch. A step may make several optimizer updates.
    """

    def __init__(self, job: Job, number: int, batches_drawn: int) -> None:
        self._job, self.number = job, number
        self._first_batch_index = self.batches_drawn = batches_drawn
        self._means: dict[str, Mean] = {}
        self.padding = PaddingStats()
        self.samples: list[dict[str, Any]] = []  # rows for samples.jsonl, on the main rank
        self.rewards: list[tuple[float, ...]] = []  # each episode's total, and its turns' if those count
        self.batch: Batch | None = None  # the last one that was passed to `updates`
        self.updates_planned = 0
        self.has_rollout = False  # `run.rollout` has been called in this step
        self.examples = self.draw()
        self._drawn_examples, self._initial_means = list(self.examples), self._means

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
        counts = Counter(example.source for example in examples)
        named_sources = [name for name in self._job.data.sources if name]
        self.log({f"mix/{name}/share": Mean(counts[name], len(examples)) for name in named_sources})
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
        metrics = {name: float(mean) for name, mean in self._means.items()}
        # The loss function reports this gap, but it describes the generation engine, so log it under
        # rollout/.
        if "train/logprob_gap" in metrics:
            metrics["rollout/logprob_gap"] = metrics.pop("train/logprob_gap")
        return metrics | self.padding.metrics()

    @property
    def has_logged(self) -> bool:
        """Whether the recipe has added to the step's metrics."""
        return self._means != self._initial_means

    @property
    def examples_were_changed(self) -> bool:
        """Whether the recipe has edited or replaced `examples`."""
        return self.examples != self._drawn_examples

    def next_rollout_batch(self) -> tuple[int, list[Example]]:
        """Return the index and examples of the batch that `run.rollout` uses next.

        That is `step.examples` on the first call in a step, and the sampler's next batch on each later one.
        """
        if self.has_rollout:
            return self.batches_drawn, self.draw()
        self.has_rollout = True
        return self._first_batch_index, self.examples
