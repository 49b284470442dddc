"""The training loop behind `run.steps()`: it evaluates, logs and saves checkpoints between steps."""

import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from accelerate.utils import set_seed

from padless.checkpoints.load import read_state
from padless.checkpoints.run_state import (
    StateSnapshot,
    capture_on_all_ranks,
    describe_location,
    digest_by_key,
)
from padless.checkpoints.save import CheckpointManager, RunExporter
from padless.errors import InvalidRunState, UserError
from padless.learner import Learner
from padless.logging.files import EVAL_SAMPLES, METRICS, SAMPLES
from padless.logging.headline import unscored_tenths
from padless.logging.logger import Logger
from padless.logging.memory import memory_metrics
from padless.report.layout_picture import build_layout_picture
from padless.rollout.missing_scores import nothing_scored
from padless.run.evaluation import (
    BatchMetricFn,
    ExamplesMetricFn,
    HeldOutRollouts,
    Metrics,
    compute_recipe_metrics,
    default_metric_fn,
    evaluation_digest,
    generate_held_out,
    held_out_digests,
)
from padless.run.invocation import Invocation
from padless.run.models import Models
from padless.run.rl_checks import (
    has_signal,
    no_signal_warning,
    require_prefetched_rollout,
    require_signal,
    why_off_policy,
)
from padless.run.rollouts import RolloutManager
from padless.run.state import TrainState
from padless.run.step import Step
from padless.run.summary import sample_preview, startup_metadata, summarise_run


class TrainingLoop:
    """Yields training steps to a recipe, and does the evaluation, logging and checkpointing around them.

    `identity` (the config, and hashes of the data, code and models) is stored in every checkpoint. `notes`
    are extra lines for the start-up summary.
    """

    def __init__(
        self,
        invocation: Invocation,
        state: TrainState,
        identity: dict[str, Any],
        notes: dict[str, str],
        logger: Logger,
        models: Models,
        rollouts: RolloutManager,
    ) -> None:
        self.job = job = models.job
        self.cfg, self.ranks, self.invocation, self.state = job.cfg, models.ranks, invocation, state
        self.logger, self.models, self._rollouts = logger, models, rollouts
        self._identity, self._notes = identity, notes
        self._eval_digest = self.ranks.gather(evaluation_digest(job, identity["sources"]))[0]
        self.checkpoints = CheckpointManager(
            invocation.folder / "checkpoints", self.cfg.checkpoint, self.ranks, self._eval_digest
        )
        assert job.model_identity
        self._exporter = RunExporter(job.cfg, job.chat, models.trained, job.model_identity)
        self._wandb_id = None if invocation.origin.is_branch else invocation.origin.state.get("wandb_id")
        # Checkpoints store the snapshot, because a step that is interrupted may have changed `run.state`.
        self._snapshot = StateSnapshot.read(
            invocation.origin.checkpoint, invocation.origin.state.get("run_state")
        )
        self.run_state = self._snapshot.restore(self.ranks.device)
        # An empty state may only mean that the recipe has not reached the line that fills it.
        self._names_state = invocation.script.is_file() and b"run.state" in invocation.script.read_bytes()

        self._metric_fns: tuple[ExamplesMetricFn | None, BatchMetricFn | None] = None, None
        self._current_step: Step | None = None  # yielded to the recipe, and not yet counted
        self._step_started = 0.0
        self._engine_timers: dict[str, float] = {}  # as they stood when the current step began
        self._unscored_steps = 0  # in a row. A resume starts at 0, since the reward may have been fixed
        # Whether the loaded weights are those of `state.step`. False before the checkpoint is loaded, and
        # while another step's checkpoint is loaded for evaluation or export.
        self.weights_match_state = False

    @property
    def last_step(self) -> int:
        return self.state.last_step(self.job)

    @property
    def _changing_models(self) -> list[Learner]:
        return [*self.models.trained.values(), *self.models.moving.values()]

    def steps(
        self, evaluate: ExamplesMetricFn | None, evaluate_batch: BatchMetricFn | None
    ) -> Iterator[Step]:
        """Yield the remaining steps. `Run.steps` describes the arguments."""
        if self.weights_match_state:  # the recipe has left one loop over the steps, and begins another
            self._end_abandoned_step(ends_run=False)
        else:
            self._start()
        if not (evaluate or evaluate_batch):
            evaluate = default_metric_fn(self.job, self.models.policy)
        self._metric_fns = evaluate, evaluate_batch
        if self.cfg.checkpoint.best:
            self._reevaluate_checkpoints()
            self._record_best()
        if self.state.evaluation_due:
            self._evaluate_and_log()
            self.save()  # so that `checkpoint.best` can rank the step that the run resumed at

        self.logger.console.start(self.state.step, self.last_step)
        while self.state.step < self.last_step:
            self.ranks.stop_if_asked()
            step = self._begin_step()
            yield step
            self._end_step(step)
            self._rollouts.check_tools()
            if self.state.step < self.last_step:
                self._check_signal()
            require_prefetched_rollout(step, self.cfg.engine)

    def finish(self) -> None:
        """Export the trained models, or the best checkpoint's, and print the closing summary."""
        logger, console = self.logger, self.logger.console
        self._end_abandoned_step(ends_run=True)
        console.stop()
        if metric := self.cfg.checkpoint.best:
            if best := self.checkpoints.best():
                self._restore_best(best, metric)
            elif self.state.step:
                console.say(
                    f"No checkpoint has a value of {metric}, so the last step is the one that is saved."
                )
            self._record_best()

        exported = self._exporter.export(self.invocation.folder, has_steps=self.job.num_steps > 0)
        if "model" not in exported:
            console.say("The policy is still the starting model, so it is not saved.")
        preview_after = sample_preview(self.models)
        self._warn_of_no_signal()
        if logger.folder:
            completion_before = (logger.metadata.get("showcase") or [None])[-1]
            console.print_closing_table(logger.folder.history(), completion_before, preview_after, exported)

    def save(self, checkpoints: CheckpointManager | None = None) -> None:
        """Save a checkpoint of the last completed step, with `checkpoints` or else the run's own manager."""
        if not self.state.step:
            return
        stored = self._identity | {"wandb_id": self._wandb_id, "progress": vars(self.state)}
        stored["optimizers"] = {name: each.record() for name, each in self.models.optimizers.items()}
        stored["fingerprint"] = self.job.data.fingerprint  # more may have been read since the start
        stored["run_state"] = self._snapshot.entry
        manager, tensors = checkpoints or self.checkpoints, self.models.tensors()
        manager.save(self.state.step, stored, tensors, self._exporter.write_model_files, self._snapshot.files)
        if self.logger.metadata.get("fingerprint") != stored["fingerprint"]:  # a resume accepts either one
            self.logger.update_metadata(fingerprint=stored["fingerprint"])
        if self.cfg.checkpoint.best and not checkpoints:
            self._record_best()

    def is_mid_step(self) -> bool:
        """Return whether some weights have been updated in a step that has not ended."""
        return any(learner.moved_in_step for learner in self._changing_models)

    def try_to_complete_step(self) -> bool:
        """After an error, mark the current step as completed if it had nothing left to change.

        Return whether the weights are those of a completed step, which a resume can continue from.
        """
        step = self._current_step
        if step and self.is_mid_step():
            updates_made = {learner.updates for learner in self.models.trained.values()}
            # The code after the error may have been about to change `run.state` or to move a reference.
            has_state = self._names_state or self.run_state or self._snapshot.entry["values"]
            may_be_unfinished = any(self.ranks.gather(bool(has_state or self.models.moving)))
            if updates_made == {step.updates_planned} and not may_be_unfinished:
                self._count_step(step)
                self._log_step()
        return not self.is_mid_step()

    def _start(self) -> None:
        """Size the microbatches, load the checkpoint, open the logs and print the summary."""
        state, logger, models = self.state, self.logger, self.models
        models.training_has_begun = True
        self._check_initial_state()
        for reference in models.moving.values():
            reference.is_in_step = lambda: self._current_step is not None
        if models.gpu and state.step < self.last_step:
            models.autotune_token_budget(models.gpu)
        if self.invocation.origin.checkpoint:
            self._load(self.invocation.origin.checkpoint, keeps_scores=True)

        # On a resume, the checkpoint's step is logged again if its evaluation was interrupted, or if its line
        # of metrics could not be written, as on a full disk.
        last_logged = state.step - 1 if state.evaluation_due else state.step
        line_was_lost = False
        if logger.folder:
            if not state.evaluation_due and (history := logger.folder.history()):
                line_was_lost = history[-1]["step"] == state.step - 1
            last_line = last_logged - 1 if line_was_lost else last_logged
            logger.folder.rewind({METRICS: last_line, EVAL_SAMPLES: last_logged, SAMPLES: state.step})

        metadata = startup_metadata(models) | self._identity | self._evaluation_metadata(last_logged)
        self._wandb_id = logger.open(self._wandb_id, **metadata)
        logger.print_summary(summarise_run(self.job, models, self._rollouts, self.last_step) | self._notes)
        self.weights_match_state = True
        if line_was_lost:
            self._log_step()
        if not state.step and (preview := sample_preview(models)):
            logger.update_metadata(showcase=logger.redact(preview[1:]))

    def _check_initial_state(self) -> None:
        """Raise if the recipe's set-up left `run.state` unfit to store, or reset what the checkpoint held."""
        capture_on_all_ranks(self.run_state, self.ranks)
        current, initial = digest_by_key(self.run_state), self.state.initial_state
        for key, restored in digest_by_key(self._snapshot.restore(self.ranks.device)).items():
            if key in initial and restored != current.get(key) == initial[key]:
                raise InvalidRunState(
                    f"The recipe sets {describe_location((key,))} to its first value before the loop, which "
                    "would discard the checkpoint's. Write run.state.setdefault(key, value) there, and "
                    "resume with checkpoint.accept_new_code=true."
                )
        self.state.initial_state = current | initial

    def _evaluation_metadata(self, last_logged: int) -> dict[str, Any]:
        """Return the `run.json` entries with the evaluation's hash, and the step since which it holds.

        A report compares only held-out metrics that come from the same evaluation settings and data.
        """
        comparable_from = last_logged + 1
        if self.logger.metadata.get("evaluation") == self._eval_digest:
            comparable_from = min(comparable_from, self.logger.metadata["comparable_from"])
        return {
            "evaluation": self._eval_digest,
            "held_out_rows": held_out_digests(self.job),
            "comparable_from": comparable_from,
        }

    def _begin_step(self) -> Step:
        self._step_started, number = time.perf_counter(), self.state.step + 1
        # Reseed at every step, so that checkpoints need not store the global random generators' states.
        set_seed(int(np.random.SeedSequence([self.cfg.seed, number]).generate_state(1)[0]))
        for learner in self.models.trained.values():
            assert learner.optimizer
            learner.optimizer.lr = learner.optimizer.cfg.lr * self.state.lr_multiplier(self.job, number)
            learner.updates = 0
        self._rollouts.sample_counts.clear()
        self._rollouts.failure_streaks = dict(self.state.failure_streaks)
        self._current_step = step = Step(self.job, number, self.state.batches_drawn, self.ranks)
        self._engine_timers = self._read_engine_timers()
        self.models.towers.begin_step(step, is_last=number >= self.last_step)
        if vllm := self.models.vllm:
            self.models.policy.veto = partial(why_off_policy, step, self.cfg.engine, vllm.max_gap)
        return step

    def _end_step(self, step: Step, ends_run: bool = False) -> None:
        self._count_step(step, ends_run)
        if step.batch and "picture" not in self.logger.metadata and self.ranks.is_main:
            self.logger.update_metadata(picture=build_layout_picture(step.batch, self.models.planner))
        save_is_due = self._is_save_due(step.number, ends_run)
        self._evaluate_and_log(save_first=save_is_due)
        if save_is_due or self.checkpoints.is_best(self.state.metrics):
            self.save()

    def _end_abandoned_step(self, ends_run: bool) -> None:
        """Finish the bookkeeping of a step during which the recipe left its loop with `break` or `return`."""
        step, state = self._current_step, self.state
        if not step:
            return
        if self.is_mid_step() or step.has_logged:
            self._end_step(step, ends_run)
            return

        # The recipe left this step before it trained or logged, so the previous step is the last one.
        self._current_step = None
        self.models.towers.end_step(step)
        if ends_run and state.step:
            if not any(name.startswith("eval/") for name in state.metrics):
                state.evaluation_due = True
                if self.logger.folder:
                    self.logger.folder.rewind({METRICS: state.step - 1})
                self._evaluate_and_log()
            if self._is_save_due(state.step, ends_run) or self.checkpoints.is_best(state.metrics):
                self.save()

    def _count_step(self, step: Step, ends_run: bool = False) -> None:
        """Record a completed step in the run's state, with its metrics and whether an evaluation is due."""
        self._snapshot = capture_on_all_ranks(self.run_state, self.ranks)
        self._current_step, state = None, self.state
        performance = self._performance_metrics(step)
        state.advance(self.job, step.batches_drawn)
        state.failure_streaks = dict(self._rollouts.failure_streaks)
        self.logger.console.set_total_steps(self.last_step)
        state.metrics = step.metrics() | self.models.towers.end_step(step) | performance
        is_last = ends_run or step.number == self.last_step
        state.evaluation_due = is_last or _is_multiple(step.number, self.cfg.eval.every)

        needs_reward = self.job.spec.needs_reward
        if not state.had_signal:
            state.had_signal = not needs_reward or any(self.ranks.gather(has_signal(state.metrics, step)))
        is_unscored = needs_reward and nothing_scored(state.metrics, "rollout")
        self._unscored_steps = self._unscored_steps + 1 if is_unscored else 0
        for learner in self._changing_models:
            learner.moved_in_step = False
        self.logger.write_samples(SAMPLES, step.samples)

    def _check_signal(self) -> None:
        """Stop a run whose rewards teach it nothing, or warn once if another loss still trains the policy."""
        has_other_loss = self.models.policy.has_other_loss
        require_signal(self.state, self.cfg, self._unscored_steps, has_other_loss)
        if self.state.step == self.cfg.train.max_steps_without_signal:
            self._warn_of_no_signal()

    def _warn_of_no_signal(self) -> None:
        if warning := no_signal_warning(self.state, self.cfg, self.models.policy.has_other_loss):
            self.logger.console.say(warning)

    def _performance_metrics(self, step: Step) -> Metrics:
        """Return the step's time and throughput, and the highest peak memory of any rank."""
        memory_by_rank = self.ranks.gather(memory_metrics(self.ranks.device))
        seconds = time.perf_counter() - self._step_started
        metrics = {"time/step": seconds, "perf/tokens_per_s": step.padding.real / seconds}
        for memory in memory_by_rank:
            metrics |= {key: max(value, metrics.get(key, 0)) for key, value in memory.items()}
        for name, total in self._read_engine_timers().items():
            metrics[f"time/{name}"] = total - self._engine_timers[name]
        return metrics

    def _read_engine_timers(self) -> dict[str, float]:
        return self.models.vllm.clock() if self.models.vllm else {}

    def _is_save_due(self, number: int, ends_run: bool) -> bool:
        every = self.cfg.checkpoint.every
        if ends_run or number == self.last_step:
            # Save the last step if there is any earlier checkpoint, or a resume would go back to that one.
            return bool(every or self.ranks.gather(self.checkpoints.latest())[0])
        return _is_multiple(number, every)

    def _evaluate_and_log(self, save_first: bool = False) -> None:
        """Evaluate if that is due, and log the step even if the evaluation is stopped or fails."""
        state = self.state
        try:
            if state.evaluation_due:
                if save_first:
                    self.save()
                self._rollouts.sample_counts.clear()  # a recipe's evaluation must sample alike after a resume
                before = capture_on_all_ranks(self.run_state, self.ranks).digest
                metrics, samples = self._evaluate(state.step)
                if (after := capture_on_all_ranks(self.run_state, self.ranks)).digest != before:
                    self._snapshot = after  # the recipe's evaluation function has changed `run.state`
                self.logger.write_samples(EVAL_SAMPLES, samples)
                state.metrics = state.metrics | metrics
                state.evaluation_due, state.evaluation = False, self._eval_digest
                if metrics and (not state.step or _is_multiple(state.step, self.cfg.eval.every)):
                    state.scheduled_evaluation = {"step": state.step} | metrics
        finally:
            self._log_step()

    def _evaluate(self, step: int) -> tuple[Metrics, list[dict[str, Any]]]:
        """Return the held-out metrics of the current weights, and the sampled completions behind them."""
        job = self.job
        generated = generate_held_out(self._rollouts, step) if job.spec.has_rollouts else HeldOutRollouts()
        metrics = compute_recipe_metrics(job, *self._metric_fns, generated.rollouts)
        metrics |= generated.metrics
        best = self.cfg.checkpoint.best
        if best and best not in metrics and not nothing_scored(metrics, best.rpartition("/")[0]):
            raise UserError(f"checkpoint.best must be one of {', '.join(metrics)}, not {best!r}.")
        return metrics, generated.samples

    def _log_step(self) -> None:
        if self.state.metrics:
            self.logger.write({"step": self.state.step} | self.state.metrics)

    def _load(self, checkpoint: Path, keeps_scores: bool = False) -> None:
        restore = partial(self.models.restore, checkpoint)
        self.checkpoints.load(checkpoint, restore, optional=self.models.optional_tensors())
        for learner in self.models.trained.values():
            learner.weights.refresh()
        for reference in self.models.moving.values():
            reference.refresh()
            if not keeps_scores:
                reference.forget_scores()

    def _record_best(self) -> None:
        self.logger.update_metadata(best=self.checkpoints.best_metrics())

    def _reevaluate_checkpoints(self) -> None:
        """Evaluate the saved checkpoints again if the evaluation's settings or data changed on a resume.

        `checkpoint.best` can only compare metrics that come from the same evaluation.
        """
        stale = self.checkpoints.find_stale_evaluations()
        if not stale:
            return
        state, resumed_from = self.state, self.invocation.origin.checkpoint
        assert resumed_from
        self.logger.console.say(
            "checkpoint.best needs metrics from one evaluation, so these steps are evaluated again: "
            + ", ".join(map(str, stale))
        )
        self.weights_match_state = False
        for step, path in stale.items():
            self._load(path)
            metrics = self.checkpoints.replace_eval_metrics(path, self._evaluate(step)[0])
            if step == state.step:
                state.metrics, state.evaluation = metrics, self._eval_digest
        if state.step not in stale:
            self._load(resumed_from)
        self.weights_match_state = True

    def _restore_best(self, checkpoint: Path, metric: str) -> None:
        """Load the best checkpoint's weights for the final export, and print which step they are from."""
        self.weights_match_state = False
        self._load(checkpoint)
        best = read_state(checkpoint)["progress"]
        history = self.logger.folder.history() if self.logger.folder else []

        compared = "the trained steps"
        best_unscored = unscored_tenths(metric, best["metrics"])
        if any(line["step"] and unscored_tenths(metric, line) > best_unscored for line in history):
            compared = "the steps with the fewest unscored or cut-off episodes"
        message = (
            f"Step {best['step']} has the best {metric} of {compared}, {best['metrics'][metric]:.3f}, "
            "and is the one that is saved."
        )
        first = history[0] if history else {}
        if first.get("step") == 0 and metric in first and not self.logger.metadata["comparable_from"]:
            message += f" The starting model's was {first[metric]:.3f}."
        self.logger.console.say(message)


def _is_multiple(step: int, every: int | None) -> bool:
    return bool(every and step % every == 0)
