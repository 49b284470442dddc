"""The three things that a job can be: training, an evaluation or a dry run."""

from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path

from padless.config import RunConfig
from padless.errors import UserError
from padless.logging.files import METRICS
from padless.logging.logger import Logger
from padless.model.validation import refuse_requantization
from padless.parallel.mesh import resolve_shard_size
from padless.parallel.ranks import Ranks
from padless.run.dry_run import DryRun
from padless.run.eval_only import evaluate_only
from padless.run.evaluation import held_out_examples
from padless.run.fitted_defaults import fit_defaults_to_data
from padless.run.invocation import Invocation
from padless.run.job import Job
from padless.run.loop import TrainingLoop
from padless.run.memory import GpuMemory, common_dtype, reset_memory
from padless.run.models import Models
from padless.run.recovery import train
from padless.run.resume import changed_settings, identity, pin_original_model, with_checked_model
from padless.run.rollouts import RolloutManager, connect_to_vllm
from padless.run.run import Run
from padless.run.spec import RecipeSpec, check_rewards_and_environments
from padless.run.start import Start


def run_recipe(
    cfg: RunConfig, needs: RecipeSpec, launch: Invocation, ranks: Ranks, recipe: Callable[[Run], None]
) -> None:
    if cfg.checkpoint.resume not in (None, "auto"):
        _check_resume_folder(Path(cfg.checkpoint.resume), launch)
    check_rewards_and_environments(cfg, needs)
    _refuse_requantising(cfg, launch, may_download=cfg.eval_only and not cfg.dry_run)
    if cfg.engine.transfer == "nccl" and not cfg.dry_run:
        from padless.engines.vllm.nccl import prepare_nccl  # imports aiohttp, which is slow

        prepare_nccl(ranks.device, cfg.engine.urls)
    reset_memory(ranks.device)
    with Logger(cfg, launch, ranks) as logger:
        if cfg.dry_run:
            job = Job.prepare(resolve_shard_size(cfg, ranks), needs)
            _plan(fit_defaults_to_data(job, launch), logger, ranks)
        elif cfg.eval_only:
            evaluate_only(resolve_shard_size(cfg, ranks), needs, launch, logger, ranks, recipe)
        else:
            _train(cfg, needs, launch, logger, ranks, recipe)
        logger.finished = True
        if launch.sweep:
            ranks.stop_if_asked()


def _refuse_requantising(cfg: RunConfig, launch: Invocation, may_download: bool) -> None:
    if not launch.origin.state:  # a run that has begun may go on
        for section, source in ({"model": cfg.model} | cfg.teachers).items():
            refuse_requantization(source, section, may_download)


def _check_resume_folder(folder: Path, launch: Invocation) -> None:
    if folder.resolve() != launch.folder.resolve():
        raise UserError(f"A resumed run writes to {folder}; it cannot go with -m or another hydra.run.dir.")
    # An empty folder is a run that was killed before it wrote anything.
    if any(folder.glob("[!.]*")) and not any(
        (folder / name).exists() for name in ("run.json", "checkpoints")
    ):
        raise UserError(f"checkpoint.resume takes a run's folder, the one with run.json. {folder} has none.")


def _train(
    cfg: RunConfig,
    needs: RecipeSpec,
    launch: Invocation,
    logger: Logger,
    ranks: Ranks,
    recipe: Callable[[Run], None],
) -> None:
    changes = changed_settings(cfg, launch)
    job = Job.prepare(resolve_shard_size(pin_original_model(cfg, launch, changes), ranks), needs)
    job = fit_defaults_to_data(job, launch)
    rollouts = RolloutManager(
        job, ranks, lambda: models.engine, lambda: start.progress.step, launch.unset_keys
    )
    with closing(rollouts):
        if job.needs.rollouts:
            rollouts.load()
            rollouts.check_data()
        if cfg.checkpoint.best and not held_out_examples(job):
            raise UserError(
                "checkpoint.best needs held-out data: data.eval_path, data.eval_fraction or eval.sets."
            )
        dtype = common_dtype(job, ranks)
        gpu = GpuMemory.of(job, ranks, dtype)
        # Only now, since this may download the weights, and a mistake above should not wait for that.
        job, model = with_checked_model(job, launch)
        _refuse_requantising(cfg, launch, may_download=True)
        start = Start.of(job, launch, changes, model, identity(cfg, job, launch, model), logger.facts)
        models = Models(job, ranks, dtype, gpu, job.needs.rollouts, logger.console.say)
        with launch.stop_on_signals(ranks), connect_to_vllm(job, models, logger, lambda: start.progress.step):
            training = TrainingLoop(job, launch, start, logger, models, rollouts)
            run = Run(job, ranks, logger, models, rollouts, start.progress, training.steps)
            train(training, partial(recipe, run))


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
