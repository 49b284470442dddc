"""What a recipe is handed: models, steps, and all that happens between two steps."""

import math
import time
from collections.abc import Iterator
from dataclasses import asdict
from functools import partial
from typing import Any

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
from padless.run.judge import Verdict, checked_rewards
from padless.run.memory import peak_memory_gib
from padless.run.models import Models
from padless.run.remembered import Remembered
from padless.run.resume import check_same_run
from padless.run.step import Step
from padless.run.summary import summarise


class Run:
    def __init__(self, job: Job, journal: Journal, ranks: Ranks) -> None:
        self.job, self.cfg, self.journal, self.ranks = job, job.cfg, journal, ranks
        self.checkpoints = Checkpoints(journal.launch.folder / "checkpoints", self.cfg.checkpoint, ranks)
        self._resumed_from = ranks.gather(self.checkpoints.latest() if self.cfg.checkpoint.resume else None)[
            0
        ]
        # The last whole step, and with the tensors all that a checkpoint holds.
        self._state: dict[str, Any] = {
            "step": 0,
            "batches_drawn": 0,
            "metrics": {"step": 0},
            "remembered": {},
        }
        self._state["evaluation_due"] = True
        identity = {
            "recipe": journal.launch.recipe,
            "config": asdict(self.cfg),
            "fingerprint": job.data.fingerprint,
        }
        before = read_state(self._resumed_from) if self._resumed_from else journal.facts
        if before:
            check_same_run(before, identity)
        self._state |= (before if self._resumed_from else {"wandb_id": before.get("wandb_id")}) | identity
        if self._state["step"] > job.steps:
            raise UserError(
                f"The run is at step {self._state['step']} already, past the {job.steps} asked for."
            )
        if self.cfg.checkpoint.best and not held_out(job):
            raise UserError("checkpoint.best needs held-out data: data.eval_path or data.eval_fraction.")

        self._rewards = checked_rewards(job, ranks) if job.kind == "prompts" else None
        self.models = Models(job, ranks)
        self.policy: Learner = self.models.policy
        self.generator: Generator = self.models.generator
        self._measure: Measure | None = None

    @property
    def last_step(self) -> int:
        return self._state["step"]

    def reward(self, step: Step, rollout: Rollout) -> Tensor:
        """`[groups, samples]`. The rollout's figures and samples go to the log."""
        assert self._rewards, "only a recipe that reads prompts has rewards"
        verdict = Verdict.of(rollout, self._rewards, self.ranks)
        step.log(verdict.training_figures())
        step.samples += verdict.samples(step.number)
        return verdict.rewards

    def remembered(self, name: str, frozen: Learner) -> Remembered:
        """A frozen model that scores each example once in the run. Checkpoints store its scores by `name`."""
        return Remembered(frozen, self._state["remembered"].setdefault(name, {}))

    def steps(self, evaluate: Measure | None = None) -> Iterator[Step]:
        """Yields the steps that are left. Evaluates, logs and saves between them.

        `evaluate` measures some held-out examples. Without it, prompts are scored by reward, replies by loss.
        """
        self._measure = evaluate or (partial(reply_loss, self.policy) if self.job.kind == "replies" else None)
        self._begin()
        for number in range(self._state["step"] + 1, self.job.steps + 1):
            self.ranks.stop_if_asked()
            started = time.perf_counter()
            # For rewards and recipes that draw random numbers: a resume then has no state to restore.
            set_seed(int(np.random.SeedSequence([self.cfg.seed, number]).generate_state(1)[0]))
            for _, optimizer in self.models.optimizers():
                optimizer.lr = optimizer.cfg.lr * schedule(self.cfg.scheduler, number, self.job.steps)
            step = Step(self.job, number, self._state["batches_drawn"])
            yield step
            self._end(step, started)

    def finish(self) -> None:
        journal, after = self.journal, showcase(self.job, self.generator)
        journal.display.stop()
        self.models.export(model := journal.launch.folder / "model")
        if journal.folder:
            journal.display.ending(
                journal.folder.history(), journal.facts.get("showcase"), after and after[1], model
            )

    def save(self) -> None:
        if self._state["step"]:
            self.checkpoints.save(self._state, self.models.tensors(), self.models.write_model_files)

    def _begin(self) -> None:
        state, journal = self._state, self.journal
        if self._resumed_from:
            self.checkpoints.load(self._resumed_from, self.models.tensors())
            for learner in self.models.trained.values():
                learner.weights.refresh()
        # A step whose evaluation was cut short is logged again, with it.
        logged = state["step"] - state["evaluation_due"]
        if journal.folder:
            journal.folder.rewind({METRICS: logged, EVAL_SAMPLES: logged, SAMPLES: state["step"]})
        facts = {key: state[key] for key in ("recipe", "config", "fingerprint")}
        journal.open(state["wandb_id"], layout=self.models.layout.name, **facts)
        state["wandb_id"] = journal.facts["wandb_id"]
        resumed = {"resumed": f"after step {state['step']}"} if self.cfg.checkpoint.resume else {}
        journal.introduce(summarise(self.job, self.models) | resumed)

        if self.ranks.device.type == "cuda" and self.job.steps:
            self._rehearse()
        if not state["step"]:
            journal.describe(showcase=showcase(self.job, self.generator))
        if state["evaluation_due"]:
            self._log([])
        journal.display.start(state["step"], self.job.steps)

    def _rehearse(self) -> None:
        job, prompts = self.job, self.job.kind == "prompts"
        longest = int(job.data.train.lengths.max()) + prompts * self.cfg.rollout.max_new_tokens
        train, unit = self.cfg.train, 2 if job.kind == "pairs" else 1
        units = math.ceil(train.batch_size / train.minibatches) * (
            self.cfg.rollout.group_size if prompts else 1
        )
        rows = unit * min(units, units // self.ranks.size + 2)  # a rank's share of an update, with slack
        self.models.tensors()  # every optimizer's moments are in memory first
        for learner in self.models.trained.values():
            learner.rehearse(longest, rows, paired=job.kind == "pairs")

    def _end(self, step: Step, started: float) -> None:
        peak = max(self.ranks.gather(peak_memory_gib(self.ranks.device)))
        seconds, number, last = time.perf_counter() - started, step.number, step.number == self.job.steps
        speed = {
            "time/step": seconds,
            "perf/tokens_per_s": step.padding.real / seconds,
            "perf/peak_memory_gib": peak,
        }
        self._state |= {
            "step": number,
            "batches_drawn": step.batches_drawn,
            "metrics": step.metrics() | speed,
        }
        self._state["evaluation_due"] = last or _is_due(number, self.cfg.eval.every)
        self.ranks.mid_step = False
        if step.batch and "picture" not in self.journal.facts and self.ranks.is_main:
            self.journal.describe(picture=picture(step.batch, self.models.planner))
        self._log(step.samples)
        every = self.cfg.checkpoint.every
        if (every and last) or _is_due(number, every) or self.checkpoints.is_best(self._state["metrics"]):
            self.save()

    def _log(self, samples: list[dict[str, Any]]) -> None:
        """A whole step is logged even if its evaluation is stopped or fails."""
        state, generations = self._state, list[dict[str, Any]]()
        try:
            if state["evaluation_due"]:
                figures = measured(held_out(self.job), self._measure) if self._measure else {}
                if self._rewards:
                    by_reward, generations = generated(self.job, self.generator, self._rewards, state["step"])
                    figures |= by_reward
                if (best := self.cfg.checkpoint.best) and best not in figures:
                    raise UserError(f"checkpoint.best must be one of {', '.join(figures)}, not {best!r}.")
                state |= {"metrics": state["metrics"] | figures, "evaluation_due": False}
        finally:
            if len(state["metrics"]) > 1:
                self.journal.write(state["metrics"], {SAMPLES: samples, EVAL_SAMPLES: generations})


def _is_due(step: int, every: int | None) -> bool:
    return bool(every and step % every == 0)
