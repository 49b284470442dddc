"""One step: its examples, its updates, and the figures gathered on the way."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from padless.batch import Batch, Example
from padless.layout.padding_stats import PaddingStats
from padless.learner import Update
from padless.losses.sums import Mean, sum_metrics
from padless.run.job import Job


class Step:
    def __init__(self, job: Job, number: int, batches_drawn: int) -> None:
        self._job, self.number = job, number
        self._first_batch = self.batches_drawn = batches_drawn
        self._figures: dict[str, Mean] = {}
        self.padding = PaddingStats()
        self.samples: list[dict[str, Any]] = []  # on the main rank
        self.rewards: list[float] = []
        self.batch: Batch | None = None  # the last that was split into updates
        self.updates_planned = 0
        self.has_played = False  # through `run.rollout`
        self.examples = self.draw()
        self._own_examples, self._first_figures = list(self.examples), self._figures

    @property
    def has_logged(self) -> bool:
        """Whether the recipe has added to the step's metrics."""
        return self._figures != self._first_figures

    @property
    def has_own_examples(self) -> bool:
        return self.examples == self._own_examples

    @property
    def key(self) -> tuple[int, ...]:
        """What makes the latest draw's completions its own: the seed, the step and the draw."""
        key = self._job.cfg.seed, self.number, self.batches_drawn - self._first_batch
        # A rollout that runs ahead has used that key already, in an earlier step.
        return (*key, 0) if self._job.cfg.engine.max_staleness else key

    def draw(self) -> list[Example]:
        """The sampler's next batch. `examples` is the step's first."""
        self.batches_drawn += 1
        examples = self._job.examples(self.batches_drawn - 1)
        drawn = Counter(example.source for example in examples)
        sources = filter(None, self._job.data.sources)
        self.log({f"mix/{name}/share": Mean(drawn[name], len(examples)) for name in sources})
        return examples

    def next_to_play(self) -> tuple[int, list[Example]]:
        """A batch and the sampler's number of it: the step's first, and after that a new one."""
        if self.has_played:
            return self.batches_drawn, self.draw()
        self.has_played = True
        return self._first_batch, self.examples

    def updates(self, batch: Batch) -> list[list[int]]:
        """The rows of each update: `train.minibatches` parts, `train.update_epochs` times over."""
        self.batch, updates = batch, self._job.updates(batch, self.number)
        self.updates_planned += len(updates)
        return updates

    def log(self, figures: Mapping[str, float | Mean]) -> None:
        """A figure that is logged several times in a step is averaged."""
        means = {name: each if isinstance(each, Mean) else Mean(each, 1) for name, each in figures.items()}
        self._figures = sum_metrics([self._figures, means])

    def log_update(self, update: Update, section: str = "train") -> None:
        """Only `train`, the policy's, counts towards `padding/*`."""
        self.log({f"{section}/{name}": value for name, value in update.metrics.items()})
        if section == "train":
            self.padding += update.padding

    def metrics(self) -> dict[str, float]:
        figures = {name: float(mean) for name, mean in self._figures.items()}
        if "train/logprob_gap" in figures:  # the loss is where both log-probs meet, but it is the decoder's
            figures["rollout/logprob_gap"] = figures.pop("train/logprob_gap")
        return figures | self.padding.metrics()
