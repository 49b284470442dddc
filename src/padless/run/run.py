"""What a recipe is handed: models, steps, and all that happens between two steps."""

import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from functools import partial

import numpy as np
from accelerate.utils import set_seed
from torch import Tensor

from padless.errors import UserError
from padless.job import Job
from padless.learner import Learner
from padless.model.optimizer import schedule
from padless.ranks import Ranks
from padless.report.picture import picture
from padless.rollout import Generator, Rollout
from padless.run.checkpoints import Checkpoints, read_state
from padless.run.evaluation import Measure, generated, held_out, measured, reply_loss, showcase
from padless.run.folder import EVAL_SAMPLES, METRICS, SAMPLES
from padless.run.journal import Journal
from padless.run.judge import Verdict, checked_rewards, job_rewards
from padless.run.memory import peak_memory_gib
from padless.run.models import Models
from padless.run.remembered import Remembered
from padless.run.resume import check_same_run
from padless.run.step import Step
from padless.run.summary import choices, summarise


@dataclass
class Progress:
    """The last whole step. With the run's identity and its tensors, this is a checkpoint."""

    step: int = 0
    batches_drawn: int = 0
    metrics: dict[str, float] = field(default_factory=dict)
    evaluation_due: bool = True
    remembered: dict[str, dict[str, list[float]]] = field(default_factory=dict)


class Run:
    def __init__(self, job: Job, journal: Journal, ranks: Ranks) -> None:
        self.job, self.cfg, self.journal, self.ranks = job, job.cfg, journal, ranks
        self.checkpoints = Checkpoints(journal.launch.folder / "checkpoints", self.cfg.checkpoint, ranks)
        latest = self.checkpoints.latest() if self.cfg.checkpoint.resume else None
        self._resumed_from = ranks.gather(latest)[0]

        self._identity = {
            "recipe": journal.launch.recipe,
            "config": asdict(self.cfg),
            "fingerprint": job.data.fingerprint,
        }
        before = read_state(self._resumed_from) if self._resumed_from else journal.facts
        if before:
            check_same_run(before, self._identity)
        self._wandb_id = before.get("wandb_id")
        self.progress = Progress(**before.get("progress", {}))
        if self.progress.step > job.steps:
            raise UserError(f"The run is at step {self.progress.step}, past the {job.steps} asked for.")
        if self.cfg.checkpoint.best and not held_out(job):
            raise UserError("checkpoint.best needs held-out data: data.eval_path or data.eval_fraction.")

        self._rewards = None
        if job.kind == "prompts":
            self._rewards = checked_rewards(job, job_rewards(job, ranks.device))
        self.models = Models(job, ranks)
        self.policy: Learner = self.models.policy
        self.generator: Generator = self.models.generator
        self._measure: Measure | None = None

    def reward(self, step: Step, rollout: Rollout) -> Tensor:
        """`[groups, samples]`. The rollout's figures and samples go to the log."""
        assert self._rewards, "only a recipe that reads prompts has rewards"
        verdict = Verdict.of(rollout, self._rewards, self.ranks, step.number)
        step.log(verdict.training_figures())
        step.samples += verdict.samples(step.number)
        return verdict.rewards

    def remembered(self, name: str, frozen: Learner) -> Remembered:
        """A frozen model that scores each example once in the run. Checkpoints store its scores by `name`."""
        return Remembered(frozen, self.progress.remembered.setdefault(name, {}))

    def steps(self, evaluate: Measure | None = None) -> Iterator[Step]:
        """Yields the steps that are left. Evaluates, logs and saves between them.

        `evaluate` measures some held-out examples. Without it, prompts are scored by reward, replies by loss.
        """
        self._measure = evaluate or (partial(reply_loss, self.policy) if self.job.kind == "replies" else None)
        self._begin()
        for number in range(self.progress.step + 1, self.job.steps + 1):
            self.ranks.stop_if_asked()
            started = time.perf_counter()
            # For rewards and recipes that draw random numbers: a resume then has no state to restore.
            set_seed(int(np.random.SeedSequence([self.cfg.seed, number]).generate_state(1)[0]))
            for _, optimizer in self.models.optimizers():
                optimizer.lr = optimizer.cfg.lr * schedule(self.cfg.scheduler, number, self.job.steps)
            step = Step(self.job, number, self.progress.batches_drawn)
            yield step
            self._end(step, started)

    def finish(self) -> None:
        journal = self.journal
        journal.display.stop()
        model = self.models.export(journal.launch.folder)["model"]
        after = showcase(self.job, self.generator)
        if journal.folder:
            journal.display.ending(
                journal.folder.history(), journal.facts.get("showcase"), after and after[1], model
            )

    def save(self) -> None:
        if self.progress.step:
            state = self._identity | {"wandb_id": self._wandb_id, "progress": vars(self.progress)}
            self.checkpoints.save(
                self.progress.step, state, self.models.tensors(), self.models.write_model_files
            )

    def _begin(self) -> None:
        progress, journal = self.progress, self.journal
        if self.models.gpu and progress.step < self.job.steps:
            self.models.fit_microbatches(self.models.gpu)
        if self._resumed_from:
            self.checkpoints.load(self._resumed_from, self.models.tensors())
            for learner in self.models.trained.values():
                learner.weights.refresh()
        # A step whose evaluation was cut short is logged again, with it.
        logged = progress.step - progress.evaluation_due
        if journal.folder:
            journal.folder.rewind({METRICS: logged, EVAL_SAMPLES: logged, SAMPLES: progress.step})
        self._wandb_id = journal.open(self._wandb_id, **choices(self.models), **self._identity)
        resumed = {"resumed": f"after step {progress.step}"} if self.cfg.checkpoint.resume else {}
        journal.introduce(summarise(self.job, self.models) | resumed)

        if not progress.step:
            journal.describe(showcase=showcase(self.job, self.generator))
        if progress.evaluation_due:
            self._log()
            self.save()  # so that `checkpoint.best` knows of a resumed step's figures
        journal.display.start(progress.step, self.job.steps)

    def _end(self, step: Step, started: float) -> None:
        peak = max(self.ranks.gather(peak_memory_gib(self.ranks.device)))
        seconds, number, last = time.perf_counter() - started, step.number, step.number == self.job.steps
        speed = {
            "time/step": seconds,
            "perf/tokens_per_s": step.padding.real / seconds,
            "perf/peak_memory_gib": peak,
        }
        progress = self.progress
        progress.step, progress.batches_drawn = number, step.batches_drawn
        progress.metrics = step.metrics() | speed
        progress.evaluation_due = last or _is_due(number, self.cfg.eval.every)
        self.ranks.mid_step = False
        if step.batch and "picture" not in self.journal.facts and self.ranks.is_main:
            self.journal.describe(picture=picture(step.batch, self.models.planner))
        self.journal.write_samples(SAMPLES, step.samples)
        every = self.cfg.checkpoint.every
        # An earlier checkpoint must never be a finished run's latest: a resume would go back to it.
        final = last and (every or self.ranks.gather(self.checkpoints.latest())[0])
        due = bool(final or _is_due(number, every))
        self._log(save_first=due)
        if due or self.checkpoints.is_best(progress.metrics):
            self.save()

    def _log(self, save_first: bool = False) -> None:
        """A whole step is logged, and saved if that is due, even if its evaluation is stopped or fails."""
        progress = self.progress
        try:
            if progress.evaluation_due:
                if save_first:
                    self.save()
                figures = measured(held_out(self.job), self._measure) if self._measure else {}
                if self._rewards:
                    by_reward, generations = generated(self.job, self.generator, self._rewards, progress.step)
                    self.journal.write_samples(EVAL_SAMPLES, generations)
                    figures |= by_reward
                if (best := self.cfg.checkpoint.best) and best not in figures:
                    raise UserError(f"checkpoint.best must be one of {', '.join(figures)}, not {best!r}.")
                progress.metrics, progress.evaluation_due = progress.metrics | figures, False
        finally:
            if progress.metrics:
                self.journal.write({"step": progress.step} | progress.metrics)


def _is_due(step: int, every: int | None) -> bool:
    return bool(every and step % every == 0)
