"""The three things that a job can be: training, an evaluation or a dry run."""

import signal
import sys
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path

from padless.batch import Kind
from padless.config import RunConfig
from padless.errors import UserError
from padless.job import Job
from padless.logging.files import METRICS, SAMPLES
from padless.logging.logger import Logger
from padless.parallel.ranks import Ranks, Stopped
from padless.report.dry_run import DryRun
from padless.rewards import Rewards
from padless.run.evaluation import generated, held_out, measured, reply_loss
from padless.run.judge import checked_rewards, job_rewards
from padless.run.launch import Launch
from padless.run.process import forget_earlier_jobs
from padless.run.run import Run
from padless.run.stopping import train
from padless.startup.gpu import Gpu
from padless.startup.models import Models
from padless.startup.summary import choices, summarise


def execute(cfg: RunConfig, kind: Kind, launch: Launch, ranks: Ranks, recipe: Callable[[Run], None]) -> None:
    if cfg.checkpoint.resume not in (None, "auto"):
        _check_resume_folder(Path(cfg.checkpoint.resume), launch)
    if kind == "prompts" and not (cfg.reward.weights or cfg.dry_run):
        raise UserError(
            "Say what to reward on this data: reward=math or reward=exact against an answer column, "
            "reward=file reward.path=<your function>, reward=model, or reward=f1 for word overlap."
        )
    if cfg.eval_only and not cfg.reward.weights:  # a score to look at, which nothing is trained on
        cfg = replace(cfg, reward=replace(cfg.reward, weights={"f1": 1.0}))
    forget_earlier_jobs(ranks.device)
    with Logger(cfg, launch, ranks) as logger:
        try:
            if cfg.dry_run:
                _plan(Job.prepare(cfg, kind), logger, ranks)
            elif cfg.eval_only:
                job = Job.prepare(cfg, "replies" if kind == "replies" else "prompts")
                with closing(job_rewards(job, ranks.device)) as rewards:
                    _evaluate(job, rewards, logger, ranks)
            else:
                with closing(Run(cfg, kind, launch, logger, ranks)) as run:
                    train(run, recipe)
            logger.finished = True
            if launch.sweep:
                ranks.stop_if_asked()
        except Stopped:
            sys.exit(128 + (ranks.signal or signal.SIGTERM))


def _check_resume_folder(folder: Path, launch: Launch) -> None:
    if folder.resolve() != launch.folder.resolve():
        raise UserError(f"A resume carries on in {folder}; it cannot go with -m or another hydra.run.dir.")
    # An empty folder is a run that was killed before it wrote anything.
    if any(folder.glob("[!.]*")) and not any(
        (folder / name).exists() for name in ("run.json", "checkpoints")
    ):
        raise UserError(f"checkpoint.resume takes a run's folder, the one with run.json. {folder} has none.")


def _evaluate(job: Job, loaded: Rewards, logger: Logger, ranks: Ranks) -> None:
    """By generation and reward under any recipe; under one that reads replies, by their loss too."""
    replies = job if job.kind == "replies" else None
    try:
        job = Job.prepare(job.cfg, "prompts") if replies else job
        rewards = checked_rewards(job, loaded)
    except UserError as error:
        if not replies:
            raise
        job, rewards = replies, None  # plain text has no prompt to complete
        logger.console.say(f"Scoring by loss alone. {error}")
    if not held_out(job):
        raise UserError("eval_only=true has nothing to score with eval.max_examples=0.")

    models = Models(replies or job, ranks, Gpu.of(job, ranks))
    logger.open(None, recipe=logger.info.recipe, config=logger.info.config, **choices(models))
    logger.introduce(summarise(job, models))
    figures, samples = generated(job, models.generator, rewards, step=0) if rewards else ({}, [])
    if replies:
        figures |= measured(held_out(replies), partial(reply_loss, models.policy))
    logger.write_samples(SAMPLES, samples)
    logger.write({"step": 0} | figures)
    if samples:
        logger.console.say(f"The completions are in {logger.info.folder / SAMPLES}")


def _plan(job: Job, logger: Logger, ranks: Ranks) -> None:
    if logger.folder:
        dry_run = DryRun(job, job.cfg.assume.ranks or ranks.size, ranks.device)
        facts = {
            "config": logger.info.config,
            "layout": dry_run.planner.layout,
            "picture": dry_run.picture(),
        }
        logger.open(None, recipe=logger.info.recipe, **facts)
        logger.introduce(dry_run.choices())
        lines = dry_run.metrics()
        logger.folder.append(METRICS, lines)
        if logger.wandb:
            for line in lines:
                logger.wandb.log(line, [])
        dry_run.show()
