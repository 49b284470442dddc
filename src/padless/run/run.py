"""What a recipe is handed: models, steps, and all that happens between two steps."""

import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
from accelerate.utils import set_seed
from torch import Tensor

from padless.batch import Kind
from padless.cached_scores import CachedScores
from padless.checkpoints.store import Checkpoints, read_state
from padless.config import RunConfig
from padless.errors import NoSignal, UserError
from padless.job import Job
from padless.learner import Learner
from padless.logging.files import EVAL_SAMPLES, METRICS, SAMPLES
from padless.logging.logger import Logger
from padless.logging.memory import peak_memory_gib
from padless.parallel.ranks import Ranks
from padless.report.picture import picture
from padless.rollout import Generator, Rollout
from padless.run.evaluation import Measure, generated, held_out, measured, reply_loss, showcase
from padless.run.judge import Verdict, checked_rewards, job_rewards
from padless.run.launch import Launch
from padless.run.no_signal import has_signal, why_no_signal
from padless.run.progress import Progress
from padless.run.resume import check_branch, check_resume, identity, with_checked_model, with_first_model
from padless.run.step import Step
from padless.startup.gpu import Gpu
from padless.startup.models import Models
from padless.startup.summary import choices, summarise


class Run:
    def __init__(self, cfg: RunConfig, kind: Kind, launch: Launch, logger: Logger, ranks: Ranks) -> None:
        self.launch, self._origin = launch, launch.origin
        job = Job.prepare(with_first_model(cfg, launch), kind)
        self._rewards = checked_rewards(job, job_rewards(job, ranks.device)) if kind == "prompts" else None
        if cfg.checkpoint.best and not held_out(job):
            raise UserError("checkpoint.best needs held-out data: data.eval_path or data.eval_fraction.")
        gpu = Gpu.of(job, ranks)
        # Only now, since this may download the weights, and a mistake above should not wait for that.
        job, model = with_checked_model(job, launch)
        self.job, self.cfg, self.logger, self.ranks = job, job.cfg, logger, ranks
        self.checkpoints = Checkpoints(launch.folder / "checkpoints", cfg.checkpoint, ranks)
        self._identity, before = identity(cfg, job, launch, model), self._origin.state
        self.progress = Progress(**before.get("progress", {}))
        self._wandb_id, self._notes = before.get("wandb_id"), {}
        if jump := self.progress.jump_in_lr(job):
            self._notes["learning rate"] = jump
        if self._origin.is_branch:
            changes = check_branch(cfg, launch, self._identity)
            self._notes["branch"] = "\n".join([f"from {self._origin.checkpoint}", *changes])
            self._wandb_id = None
            self.progress.branch(job, before)
        elif before:
            check_resume(cfg, launch, self._identity, logger.facts)
            self._notes["resumed"] = f"after step {self.progress.step}"
        self.last_step = self.progress.last_step(job)
        if self.progress.step > self.last_step:
            raise UserError(f"The run is at step {self.progress.step}, past the {self.last_step} asked for.")

        self.models = Models(job, ranks, gpu)
        self.policy: Learner = self.models.policy
        self.generator: Generator = self.models.generator
        self._measure: Measure | None = None
        self._in_progress: tuple[Step, float] | None = None  # and when it started
        self.has_begun = False  # the weights are those of `progress`

    def reward(self, step: Step, rollout: Rollout) -> Tensor:
        """`[groups, samples]`. The rollout's figures and samples go to the log."""
        assert self._rewards, "only a recipe that reads prompts has rewards"
        verdict = Verdict.of(rollout, self._rewards, self.ranks, step.number)
        step.log(verdict.training_figures())
        step.samples += verdict.samples(step.number)
        return verdict.rewards

    def remembered(self, name: str, frozen: Learner) -> CachedScores:
        """A frozen model that scores each example once in the run. Checkpoints store its scores by `name`."""
        return CachedScores(frozen, self.progress.remembered.setdefault(name, {}))

    def steps(self, evaluate: Measure | None = None) -> Iterator[Step]:
        """Yields the steps that are left. Evaluates, logs and saves between them.

        `evaluate` measures some held-out examples. Without it, prompts are scored by reward, replies by loss.
        """
        self._measure = evaluate or (partial(reply_loss, self.policy) if self.job.kind == "replies" else None)
        self._begin()
        for number in range(self.progress.step + 1, self.last_step + 1):
            self.ranks.stop_if_asked()
            started = time.perf_counter()
            # For rewards and recipes that draw random numbers: a resume then has no state to restore.
            set_seed(int(np.random.SeedSequence([self.cfg.seed, number]).generate_state(1)[0]))
            for _, optimizer in self.models.optimizers():
                optimizer.lr = optimizer.cfg.lr * self.progress.share_of_lr(self.job, number)
            for learner in self.models.trained.values():
                learner.updates = 0
            step = Step(self.job, number, self.progress.batches_drawn)
            self._in_progress = step, started
            yield step
            self._end(step, started)

    def finish(self) -> None:
        logger, progress = self.logger, self.progress
        logger.console.stop()
        if (metric := self.cfg.checkpoint.best) and (best := self.checkpoints.best()):
            self.has_begun = False
            self._load(best)
            then = read_state(best)["progress"]
            first = next(iter(logger.folder.history()), {}) if logger.folder else {}
            start = (
                f" The starting model's was {first[metric]:.3f}."
                if first.get("step") == 0 and metric in first
                else ""
            )
            logger.console.say(
                f"Step {then['step']} has the best {metric} of the trained steps, "
                f"{then['metrics'][metric]:.3f}, and is the one that is saved.{start}"
            )
        saved = self.models.export(self.launch.folder)
        if "model" not in saved:
            logger.console.say("The policy is still the starting model, so it is not saved.")
        after = showcase(self.job, self.generator)
        if self._watches_signal and progress.step and not progress.had_signal:
            logger.console.say(
                f"No step gave the policy a signal. {why_no_signal(progress.metrics, self.cfg)}"
            )
        if logger.folder:
            before = (logger.facts.get("showcase") or [None])[-1]
            logger.console.ending(logger.folder.history(), before, after, saved)

    def save(self, checkpoints: Checkpoints | None = None) -> None:
        if self.progress.step:
            state = self._identity | {"wandb_id": self._wandb_id, "progress": vars(self.progress)}
            (checkpoints or self.checkpoints).save(
                self.progress.step, state, self.models.tensors(), self.models.write_model_files
            )

    def complete_step(self) -> bool:
        """After a failure: whether the weights are a whole step's, as after the last update of one."""
        if self.ranks.mid_step and self._in_progress:
            step, started = self._in_progress
            if {learner.updates for learner in self.models.trained.values()} == {step.updates_planned}:
                self._count(step, started)
                self.logger.write({"step": step.number} | self.progress.metrics)
        return not self.ranks.mid_step

    def close(self) -> None:
        if self._rewards:
            self._rewards.close()

    def _load(self, checkpoint: Path) -> None:
        self.checkpoints.load(checkpoint, self.models.tensors())
        for learner in self.models.trained.values():
            learner.weights.refresh()

    def _begin(self) -> None:
        progress, logger = self.progress, self.logger
        if self.models.gpu and progress.step < self.last_step:
            self.models.fit_microbatches(self.models.gpu)
        if self._origin.checkpoint:
            self._load(self._origin.checkpoint)
        # A step whose evaluation was cut short is logged again, with it.
        logged = progress.step - progress.evaluation_due
        if logger.folder:
            logger.folder.rewind({METRICS: logged, EVAL_SAMPLES: logged, SAMPLES: progress.step})
        self._wandb_id = logger.open(self._wandb_id, **choices(self.models), **self._identity)
        logger.introduce(summarise(self.job, self.models, self.last_step) | self._notes)
        self.has_begun = True

        if not progress.step and (shown := showcase(self.job, self.generator)):
            logger.describe(showcase=shown[1:])  # without the prompt, which may quote the environment
        if progress.evaluation_due:
            self._log()
            self.save()  # so that `checkpoint.best` knows of a resumed step's figures
        logger.console.start(progress.step, self.last_step)

    def _count(self, step: Step, started: float) -> None:
        peak = max(self.ranks.gather(peak_memory_gib(self.ranks.device)))
        seconds, number, progress = time.perf_counter() - started, step.number, self.progress
        speed = {
            "time/step": seconds,
            "perf/tokens_per_s": step.padding.real / seconds,
            "perf/peak_memory_gib": peak,
        }
        progress.step, progress.batches_drawn = number, step.batches_drawn
        progress.metrics = step.metrics() | speed
        progress.evaluation_due = number == self.last_step or _is_due(number, self.cfg.eval.every)
        progress.had_signal |= has_signal(progress.metrics, step.samples)
        self.ranks.mid_step = False
        self.logger.write_samples(SAMPLES, step.samples)

    def _end(self, step: Step, started: float) -> None:
        self._count(step, started)
        progress, number = self.progress, step.number
        if step.batch and "picture" not in self.logger.facts and self.ranks.is_main:
            self.logger.describe(picture=picture(step.batch, self.models.planner))
        every = self.cfg.checkpoint.every
        # An earlier checkpoint must never be a finished run's latest: a resume would go back to it.
        final = number == self.last_step and (every or self.ranks.gather(self.checkpoints.latest())[0])
        due = bool(final or _is_due(number, every))
        self._log(save_first=due)
        if due or self.checkpoints.is_best(progress.metrics):
            self.save()
        patience = self.cfg.train.max_steps_without_signal
        if (
            self._watches_signal
            and patience
            and patience <= number < self.last_step
            and not progress.had_signal
        ):
            raise NoSignal(
                f"{number} steps have given the policy no signal. {why_no_signal(progress.metrics, self.cfg)}"
            )

    @property
    def _watches_signal(self) -> bool:
        return bool(self.cfg.train.max_steps_without_signal) and "reward/mean" in self.progress.metrics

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
                    self.logger.write_samples(EVAL_SAMPLES, generations)
                    figures |= by_reward
                if (best := self.cfg.checkpoint.best) and best not in figures:
                    raise UserError(f"checkpoint.best must be one of {', '.join(figures)}, not {best!r}.")
                progress.metrics, progress.evaluation_due = progress.metrics | figures, False
        finally:
            if progress.metrics:
                self.logger.write({"step": progress.step} | progress.metrics)


def _is_due(step: int, every: int | None) -> bool:
    return bool(every and step % every == 0)
