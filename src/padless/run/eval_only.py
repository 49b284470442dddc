"""`eval_only=true`: generation and reward under any recipe, and then the recipe's own evaluation."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from pathlib import Path

from padless.config import ModelConfig, RunConfig
from padless.config.tree import get_nested
from padless.errors import UserError, first_line
from padless.logging.files import SAMPLES
from padless.logging.logger import Logger
from padless.model.identity import describe_difference, identify_model
from padless.parallel.failures import failed_on_all_ranks
from padless.parallel.ranks import Ranks
from padless.run.evaluation import (
    HeldOutRollouts,
    RecipeMetrics,
    default_metric_fn,
    generate_held_out,
    held_out_digests,
    held_out_examples,
)
from padless.run.fitted_defaults import fit_defaults_to_data
from padless.run.invocation import Invocation
from padless.run.job import Job
from padless.run.memory import GpuMemory, common_dtype
from padless.run.models import Models
from padless.run.resume_point import facts_of
from padless.run.rollouts import RolloutManager, connect_to_vllm
from padless.run.run import Run
from padless.run.spec import Declared, RecipeSpec
from padless.run.state import TrainState
from padless.run.step import Step
from padless.run.summary import choices, summarise

LEFT_OUT = "The recipe's own metrics are left out."
_WITH_REFERENCE = ("pairs", "labelled")  # shapes of data whose losses compare with a reference model


class _Evaluated(BaseException):
    """Leaves the recipe at its loop, since what follows that expects a trained model."""


def evaluate_only(
    cfg: RunConfig,
    needs: RecipeSpec,
    launch: Invocation,
    logger: Logger,
    ranks: Ranks,
    recipe: Callable[[Run], None],
) -> None:
    own, prompts = _jobs(cfg, needs, logger)
    if own:
        fit_defaults_to_data(own, launch)
        own = _with_default_reference(own, launch.recipe, logger, is_needed=not prompts)
    job = own or prompts
    assert job
    rollouts = RolloutManager(prompts or job, ranks, lambda: models.engine, unset_keys=launch.unset_keys)
    with closing(rollouts), ExitStack() as stack:
        generates = prompts is not None and _can_reward(rollouts, own, logger)
        if not held_out_examples(job):
            raise UserError("eval_only=true has nothing to score with eval.max_examples=0.")
        if cfg.engine.is_remote and not generates:
            raise UserError("engine=vllm has nothing to generate: this evaluation has no reward.")
        dtype = common_dtype(job, ranks)
        models = Models(job, ranks, dtype, GpuMemory.of(job, ranks, dtype), generates, logger.console.say)
        if cfg.engine.is_remote:
            stack.enter_context(launch.stop_on_signals(ranks))  # so that the weights' copies are removed
            stack.enter_context(connect_to_vllm(rollouts.job, models, logger, lambda: 0))
        facts = choices(models) | {"held_out_rows": held_out_digests(rollouts.job if generates else job)}
        logger.open(None, recipe=logger.info.recipe, config=logger.info.config, **facts)
        logger.introduce(summarise(rollouts.job if generates else job, models, rollouts))

        drawn = generate_held_out(rollouts, step=0) if generates else HeldOutRollouts()
        logger.write_samples(SAMPLES, drawn.samples)
        if generates:
            rollouts.check_tools(is_whole_run=True)
        metrics = _own_metrics(cfg, own, logger, models, rollouts, recipe, drawn) if own else {}
        logger.write({"step": 0} | drawn.metrics | metrics)
        if drawn.samples:
            logger.console.say(f"The completions are in {logger.info.folder / SAMPLES}")


def _with_default_reference(job: Job, recipe: str, logger: Logger, is_needed: bool) -> Job | None:
    """For what a run of this recipe saved, `eval.reference` is the model that the run began with.

    None if that is gone, since a trained model's figures against itself would read as no progress.
    """
    cfg, needs = job.cfg, job.needs
    folder = Path(cfg.model.name_or_path).expanduser().resolve()
    facts = facts_of(folder.parent) if folder.name in ("model", "adapter") else {}
    record = get_nested(facts, ("sources", "model"))
    has_reference = needs.can_generate and needs.kind in _WITH_REFERENCE
    if cfg.eval.reference or not (has_reference and record and facts.get("recipe") == recipe):
        return job
    start = str(record["name_or_path"])
    with suppress(UserError):
        if not describe_difference(record, identify_model(ModelConfig(start))):
            tokens = [*(get_nested(facts, ("config", "model", "add_tokens")) or ()), *cfg.model.add_tokens]
            model = replace(cfg.model, add_tokens=list(dict.fromkeys(tokens)))  # the reference needs them too
            return replace(job, cfg=replace(cfg, model=model, eval=replace(cfg.eval, reference=start)))
    why = f"This model was trained from {start}, which has moved or changed. Name it with eval.reference."
    if is_needed:
        raise UserError(why)
    logger.console.say(f"{LEFT_OUT} {why}")
    return None


def _jobs(cfg: RunConfig, needs: RecipeSpec, logger: Logger) -> tuple[Job | None, Job | None]:
    """The data as the recipe reads it, and as prompts to complete. At least one of the two is there."""
    if needs.rollouts:
        return (job := Job.prepare(cfg, needs)), job
    rewarded = needs.can_generate and any(
        part.reward.weights or part.env.active for part in cfg.data_sources.values()
    )
    as_prompts = Declared("prompts").needs(cfg)
    try:
        own = Job.prepare(cfg, needs)
    except UserError as error:
        if needs.kind == "replies" or cfg.eval.reference or not rewarded:
            raise
        prompts = Job.prepare(cfg, as_prompts)
        logger.console.say(f"{LEFT_OUT} They need {'pairs' if needs.paired else 'labels'}. {error}")
        return None, prompts
    try:
        return own, Job.prepare(cfg, as_prompts) if rewarded else None
    except UserError as error:  # plain text has no prompt to complete
        logger.console.say(f"Scoring by loss alone. {error}")
        return own, None


def _can_reward(rollouts: RolloutManager, own: Job | None, logger: Logger) -> bool:
    rollouts.load()
    try:
        rollouts.check_data()
    except UserError as error:
        if not own or own.needs.rollouts:
            raise
        logger.console.say(f"Scoring by loss alone. {error}")
        return False
    return True


def _own_metrics(
    cfg: RunConfig,
    job: Job,
    logger: Logger,
    models: Models,
    rollouts: RolloutManager,
    recipe: Callable[[Run], None],
    drawn: HeldOutRollouts,
) -> dict[str, float]:
    """`cfg` is the user's, and the job's may have a default `eval.reference`."""
    metrics, reference = dict[str, float](), cfg.eval.reference

    def loop(measures: RecipeMetrics) -> Iterator[Step]:
        metrics.update(measures(job, drawn.rollouts))
        raise _Evaluated

    try:
        recipe(Run(job, models.ranks, logger, models, rollouts, TrainState(), loop))
    except _Evaluated:
        pass
    except Exception as error:  # a recipe may count on an optimizer, or on having steps
        if reference or job.cfg.teachers or not failed_on_all_ranks(models.ranks, error):
            raise
        logger.console.say(f"{LEFT_OUT} It raised {type(error).__name__}: {first_line(error)}")

    if reference and not (metrics and models.has_reference):
        raise UserError(
            "eval.reference needs a recipe whose evaluation uses a reference model, as dpo.py's does."
        )
    if metrics and models.has_reference and not reference and job.cfg.eval.reference:
        logger.console.say(f"The reference is {job.cfg.eval.reference}, which this model was trained from.")
    elif metrics and models.has_reference and not reference:
        logger.console.say(
            "The model is its own reference here. To compare it with the one that it was trained from, "
            "set eval.reference=<that model>."
        )
    # Replies always have their loss. A pair's default has the names of DPO's metrics, so it only stands in.
    if (default := default_metric_fn(job, models.policy)) and not (metrics and job.needs.paired):
        return RecipeMetrics(default)(job, {}) | metrics
    return metrics
