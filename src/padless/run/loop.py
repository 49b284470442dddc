"""The loop over a run's steps, and all that happens between two of them."""

import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from accelerate.utils import set_seed

from padless.checkpoints.load import read_state
from padless.checkpoints.run_export import RunExporter
from padless.checkpoints.save import CheckpointManager
from padless.errors import UserError
from padless.logging.files import EVAL_SAMPLES, METRICS, SAMPLES
from padless.logging.headline import unscored_tenths
from padless.logging.logger import Logger
from padless.logging.memory import memory_metrics
from padless.report.layout_picture import build_layout_picture
from padless.rollout.missing_scores import nothing_scored
from padless.run.evaluation import (
    HeldOutRollouts,
    RecipeMetrics,
    default_metric_fn,
    evaluation_digest,
    generate_held_out,
    held_out_digests,
)
from padless.run.guards import (
    has_signal,
    require_playing,
    stop_without_scores,
    stop_without_signal,
    warning_without_signal,
    why_off_policy,
)
from padless.run.invocation import Invocation
from padless.run.job import Job
from padless.run.models import Models
from padless.run.rollouts import RolloutManager
from padless.run.start import Start
from padless.run.step import Step
from padless.run.summary import choices, preview, summarise


class TrainingLoop:
    def __init__(
        self,
        job: Job,
        launch: Invocation,
        start: Start,
        logger: Logger,
        models: Models,
        rollouts: RolloutManager,
    ) -> None:
        self.job, self.cfg, self.launch, self.logger = job, job.cfg, launch, logger
        self.models, self.ranks, self._rollouts = models, models.ranks, rollouts
        self._start, self.progress = start, start.progress
        self._evaluation = self.ranks.gather(evaluation_digest(job, start.identity["sources"]))[0]
        self.checkpoints = CheckpointManager(
            launch.folder / "checkpoints", self.cfg.checkpoint, self.ranks, self._evaluation
        )
        self._saver = RunExporter(job.cfg, job.chat, models.trained, start.model)
        self._wandb_id = start.wandb_id
        self._in_progress: tuple[Step, float] | None = None  # and when it started
        self._measure = RecipeMetrics()
        self._clock: dict[str, float] = {}  # the engine's, at that time
        self._unscored_steps = 0  # in a row. A resume starts at 0, since the reward may have been mended
        self.has_begun = False  # the weights are those of `progress`

    @property
    def last_step(self) -> int:
        return self.progress.last_step(self.job)

    def steps(self, own: RecipeMetrics) -> Iterator[Step]:
        if self.has_begun:  # the recipe has left one loop over the steps, and begins another
            self._end_abandoned_step(ends_early=False)
        else:
            self._begin()
        self._measure = own or RecipeMetrics(default_metric_fn(self.job, self.models.policy))
        if self.cfg.checkpoint.best:
            self._evaluate_checkpoints_again()
            self._note_best()
        if self.progress.evaluation_due:
            self._evaluate_and_log()
            self.save()  # so that `checkpoint.best` knows of a resumed step's metrics
        self.logger.console.start(self.progress.step, self.last_step)
        while (number := self.progress.step + 1) <= self.last_step:
            self.ranks.stop_if_asked()
            started = time.perf_counter()
            step, self._clock = self._new_step(number), self._read_clock()
            self._in_progress = step, started
            if servers := self.models.servers:
                self.models.policy.veto = partial(why_off_policy, step, self.cfg.engine, servers.max_gap)
            yield step
            self._end_step(step, started)
            self._rollouts.check_tools()
            stop_without_signal(self.progress, self.cfg, self.last_step)
            stop_without_scores(self._unscored_steps, self.progress, self.cfg, self.last_step)
            require_playing(step, self.cfg.engine)

    def mid_step(self) -> bool:
        """Whether some weights have moved in a step that has not ended."""
        return any(learner.moved_in_step for learner in self.models.trained.values())

    def complete_step(self) -> bool:
        """After a failure: whether the weights are a whole step's, as after the last update of one."""
        if self.mid_step() and self._in_progress:
            step, started = self._in_progress
            if {learner.updates for learner in self.models.trained.values()} == {step.updates_planned}:
                self._count(step, started)
                self._log()
        return not self.mid_step()

    def save(self, checkpoints: CheckpointManager | None = None) -> None:
        if self.progress.step:
            state = self._start.identity | {"wandb_id": self._wandb_id, "progress": vars(self.progress)}
            (checkpoints or self.checkpoints).save(
                self.progress.step, state, self.models.tensors(), self._saver.write_model_files
            )
            if self.cfg.checkpoint.best and not checkpoints:
                self._note_best()

    def finish(self) -> None:
        logger, console = self.logger, self.logger.console
        self._end_abandoned_step(ends_early=True)
        console.stop()
        if (metric := self.cfg.checkpoint.best) and (best := self.checkpoints.best()):
            self._go_back_to(best, metric)
        elif metric and self.progress.step:
            console.say(
                f"No checkpoint has a figure for {metric}, so the last step is the one that is saved."
            )
        if metric:
            self._note_best()
        saved = self._saver.export(self.launch.folder, has_steps=self.job.steps > 0)
        if "model" not in saved:
            console.say("The policy is still the starting model, so it is not saved.")
        after = preview(self.job, self.models.policy.weights)
        if warning := warning_without_signal(self.progress, self.cfg):
            console.say(warning)
        if logger.folder:
            before = (logger.facts.get("showcase") or [None])[-1]
            console.ending(logger.folder.history(), before, after, saved)

    def _begin(self) -> None:
        progress, logger, models = self.progress, self.logger, self.models
        models.complete = True
        if models.gpu and progress.step < self.last_step:
            models.fit_microbatches(models.gpu)
        if self.launch.origin.checkpoint:
            self._load(self.launch.origin.checkpoint)
        # A step whose evaluation was cut short is logged again, with it.
        logged = progress.step - progress.evaluation_due
        # So is one that was saved after its line had failed to be written, as on a full disk.
        history = logger.folder.history() if logger.folder else []
        line_was_lost = logged == progress.step and [line["step"] for line in history[-1:]] == [logged - 1]
        if logger.folder:
            last_steps = {METRICS: logged - line_was_lost, EVAL_SAMPLES: logged, SAMPLES: progress.step}
            logger.folder.rewind(last_steps)
        facts = choices(models) | self._start.identity | self._evaluation_facts(logged)
        self._wandb_id = logger.open(self._wandb_id, **facts)
        logger.introduce(summarise(self.job, models, self._rollouts, self.last_step) | self._start.notes)
        self.has_begun = True
        if line_was_lost:
            self._log()
        if not progress.step and (shown := preview(self.job, models.policy.weights)):
            logger.describe(showcase=logger.redacted(shown[1:]))

    def _evaluation_facts(self, last_logged: int) -> dict[str, Any]:
        """For `run.json`, so that a report knows which logged figures it may compare."""
        facts = {"evaluation": self._evaluation, "held_out_rows": held_out_digests(self.job)}
        is_same = self.logger.facts.get("evaluation") == self._evaluation
        first = self.logger.facts["comparable_from"] if is_same else last_logged + 1
        return facts | {"comparable_from": min(first, last_logged + 1)}

    def _evaluate_checkpoints_again(self) -> None:
        """Those whose figures are from before a resume changed the evaluation, so that all can be ranked."""
        if not (earlier := self.checkpoints.find_stale_evaluations()):
            return
        progress, origin = self.progress, self.launch.origin.checkpoint
        assert origin
        self.logger.console.say(
            "checkpoint.best needs figures from one evaluation, so these steps are evaluated again: "
            + ", ".join(map(str, earlier))
        )
        self.has_begun = False
        for step, path in earlier.items():
            self._load(path)
            metrics = self.checkpoints.replace_eval_metrics(path, self._held_out_figures(step)[0])
            if step == progress.step:
                progress.metrics, progress.evaluation = metrics, self._evaluation
        if progress.step not in earlier:
            self._load(origin)
        self.has_begun = True

    def _note_best(self) -> None:
        self.logger.describe(best=self.checkpoints.best_metrics())

    def _new_step(self, number: int) -> Step:
        # For rewards and recipes that draw random numbers: a resume then has no state to restore.
        set_seed(int(np.random.SeedSequence([self.cfg.seed, number]).generate_state(1)[0]))
        for learner in self.models.trained.values():
            assert learner.optimizer
            learner.optimizer.lr = learner.optimizer.cfg.lr * self.progress.share_of_lr(self.job, number)
            learner.updates = 0
        self._rollouts.drawn.clear()
        return Step(self.job, number, self.progress.batches_drawn)

    def _end_step(self, step: Step, started: float, ends_early: bool = False) -> None:
        self._count(step, started, ends_early)
        if step.batch and "picture" not in self.logger.facts and self.ranks.is_main:
            self.logger.describe(picture=build_layout_picture(step.batch, self.models.planner))
        save_is_due = self._save_is_due(step.number, ends_early)
        self._evaluate_and_log(save_first=save_is_due)
        if save_is_due or self.checkpoints.is_best(self.progress.metrics):
            self.save()

    def _end_abandoned_step(self, ends_early: bool) -> None:
        """After a `break` or `return` in the recipe's loop, which never comes back to `steps`."""
        if not self._in_progress:
            return
        (step, started), progress = self._in_progress, self.progress
        if self.mid_step() or step.has_logged:
            self._end_step(step, started, ends_early)
            return
        self._in_progress = None
        if ends_early and progress.step:  # the loop was left before this step did anything
            if not any(name.startswith("eval/") for name in progress.metrics):
                progress.evaluation_due = True
                if self.logger.folder:
                    self.logger.folder.rewind({METRICS: progress.step - 1})
                self._evaluate_and_log()
            if self._save_is_due(progress.step, ends_early) or self.checkpoints.is_best(progress.metrics):
                self.save()

    def _count(self, step: Step, started: float, ends_early: bool = False) -> None:
        self._in_progress = None
        memory = self.ranks.gather(memory_metrics(self.ranks.device))
        seconds, number, progress = time.perf_counter() - started, step.number, self.progress
        speed = {
            "time/step": seconds,
            "perf/tokens_per_s": step.padding.real / seconds,
            **{key: max(own.get(key, 0) for own in memory) for figures in memory for key in figures},
        }
        speed |= {f"time/{name}": now - self._clock[name] for name, now in self._read_clock().items()}
        progress.count_step(self.job, step.batches_drawn)
        self.logger.console.set_length(self.last_step)
        progress.metrics = step.metrics() | speed
        progress.evaluation_due = (
            ends_early or number == self.last_step or _is_due(number, self.cfg.eval.every)
        )
        progress.had_signal |= not self.job.needs.from_rewards or has_signal(progress.metrics, step.rewards)
        is_unscored = self.job.needs.from_rewards and nothing_scored(progress.metrics, "rollout")
        self._unscored_steps = self._unscored_steps + 1 if is_unscored else 0
        for learner in self.models.trained.values():
            learner.moved_in_step = False
        self.logger.write_samples(SAMPLES, step.samples)

    def _read_clock(self) -> dict[str, float]:
        return self.models.servers.clock() if self.models.servers else {}

    def _save_is_due(self, number: int, ends_early: bool) -> bool:
        every = self.cfg.checkpoint.every
        # An earlier checkpoint must never be a finished run's latest: a resume would go back to it.
        is_last = ends_early or number == self.last_step
        final = is_last and (every or self.ranks.gather(self.checkpoints.latest())[0])
        return bool(final or _is_due(number, every))

    def _evaluate_and_log(self, save_first: bool = False) -> None:
        """The step is logged, and saved if asked, even if its evaluation is stopped or fails."""
        try:
            if self.progress.evaluation_due:
                if save_first:
                    self.save()
                self._evaluate()
        finally:
            self._log()

    def _evaluate(self) -> None:
        progress = self.progress
        self._rollouts.drawn.clear()  # a recipe's own evaluation must draw the same after a resume
        metrics, samples = self._held_out_figures(progress.step)
        self.logger.write_samples(EVAL_SAMPLES, samples)
        progress.metrics, progress.evaluation_due = progress.metrics | metrics, False
        progress.evaluation = self._evaluation

    def _held_out_figures(self, step: int) -> tuple[dict[str, float], list[dict[str, Any]]]:
        """Of the loaded weights, and the samples that gave them."""
        drawn = generate_held_out(self._rollouts, step) if self.job.needs.rollouts else HeldOutRollouts()
        metrics = self._measure(self.job, drawn.rollouts) | drawn.metrics
        best = self.cfg.checkpoint.best
        if best and best not in metrics and not nothing_scored(metrics, best.rpartition("/")[0]):
            raise UserError(f"checkpoint.best must be one of {', '.join(metrics)}, not {best!r}.")
        return metrics, drawn.samples

    def _log(self) -> None:
        if self.progress.metrics:
            self.logger.write({"step": self.progress.step} | self.progress.metrics)

    def _load(self, checkpoint: Path) -> None:
        self.checkpoints.load(checkpoint, self.models.tensors())
        for learner in self.models.trained.values():
            learner.weights.refresh()

    def _go_back_to(self, best: Path, metric: str) -> None:
        self.has_begun = False
        self._load(best)
        then = read_state(best)["progress"]
        history = self.logger.folder.history() if self.logger.folder else []
        first, missing = next(iter(history), {}), unscored_tenths(metric, then["metrics"])
        compared = "the trained steps"
        if any(line["step"] and unscored_tenths(metric, line) > missing for line in history):
            compared = "the steps with the fewest unscored or cut-off episodes"
        measured_first = (
            first.get("step") == 0 and metric in first and not self.logger.facts["comparable_from"]
        )
        start = f" The starting model's was {first[metric]:.3f}." if measured_first else ""
        self.logger.console.say(
            f"Step {then['step']} has the best {metric} of {compared}, "
            f"{then['metrics'][metric]:.3f}, and is the one that is saved.{start}"
        )


def _is_due(step: int, every: int | None) -> bool:
    return bool(every and step % every == 0)
