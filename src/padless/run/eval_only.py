"""`eval_only=true`: evaluates a model without training it, by its rewards and the recipe's own metrics."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from padless.config import ModelConfig, RunConfig
from padless.config.tree import get_nested
from padless.errors import UserError, first_line
from padless.logging.files import SAMPLES
from padless.logging.logger import Logger
from padless.model.identity import describe_difference, identify_model
from padless.parallel.failures import failed_on_all_ranks
from padless.run.evaluation import (
    BatchMetricFn,
    ExamplesMetricFn,
    HeldOutRollouts,
    Metrics,
    compute_recipe_metrics,
    default_metric_fn,
    generate_held_out,
    held_out_digests,
)
from padless.run.invocation import Invocation, read_metadata_if_intact
from padless.run.job import Job, fit_defaults_to_data, prepare_job
from padless.run.models import Models
from padless.run.rollouts import RolloutManager
from padless.run.spec import RecipeSpec
from padless.run.step import Step
from padless.run.summary import startup_metadata, summarise_run

NO_RECIPE_METRICS = "The recipe's own metrics are left out."


def prepare_eval_jobs(
    cfg: RunConfig, spec: RecipeSpec, invocation: Invocation, logger: Logger
) -> tuple[Job, Job]:
    """Tokenise the data in two ways for `eval_only`, and return a `Job` for each.

    The first job has the data in the recipe's format, such as preference pairs, for the recipe's own metrics.
    The second job has only the prompts, to sample completions for the rewards. If only one of the two formats
    applies, its job is returned twice.
    """
    cfg = replace(cfg, train=replace(cfg.train, max_steps=0), lora=replace(cfg.lora, rank=0))
    if spec.has_rollouts:
        job = fit_defaults_to_data(prepare_job(cfg, spec), invocation)
        return job, job
    has_reward = spec.can_generate and any(
        source.reward.weights or source.env.active for source in cfg.data_sources.values()
    )

    try:
        job = prepare_job(cfg, spec)
    except UserError as error:
        if spec.kind == "replies" or cfg.eval.reference or not has_reward:
            raise
        prompts_job = prepare_job(cfg, RecipeSpec("prompts"))
        logger.console.say(f"{NO_RECIPE_METRICS} They need {'pairs' if spec.paired else 'labels'}. {error}")
        return prompts_job, prompts_job

    rollout_job = None
    if has_reward:
        try:
            rollout_job = prepare_job(cfg, RecipeSpec("prompts"))
        except UserError as error:  # plain text has no prompt to complete
            logger.console.say(f"Scoring by loss alone. {error}")

    job = fit_defaults_to_data(job, invocation)
    try:
        job = _set_default_reference(job, invocation.recipe)
    except UserError as error:
        if not rollout_job:
            raise
        logger.console.say(f"{NO_RECIPE_METRICS} {error}")
        return rollout_job, rollout_job
    return job, rollout_job or job


def _set_default_reference(job: Job, recipe: str) -> Job:
    """If this recipe trained the evaluated model, default `eval.reference` to the model that it started from.

    Raise if that starting model has moved or changed, since comparing a model with itself would show no
    progress.
    """
    cfg = job.cfg
    uses_reference = job.spec.can_generate and job.spec.kind in ("pairs", "labelled")
    uses_reference &= getattr(getattr(cfg, "loss", None), "has_reference", True)
    folder = Path(cfg.model.name_or_path).expanduser().resolve()
    if cfg.eval.reference or not uses_reference or folder.name not in ("model", "adapter"):
        return job
    metadata = read_metadata_if_intact(folder.parent)
    identity = get_nested(metadata, ("sources", "model"))
    if not identity or metadata.get("recipe") != recipe:
        return job

    start = str(identity["name_or_path"])
    with suppress(UserError):
        if not describe_difference(identity, identify_model(ModelConfig(start))):
            # The reference model also needs the tokens that were added to the vocabulary for training.
            tokens = [*(get_nested(metadata, ("config", "model", "add_tokens")) or ()), *cfg.model.add_tokens]
            model = replace(cfg.model, add_tokens=list(dict.fromkeys(tokens)))
            return replace(job, cfg=replace(cfg, model=model, eval=replace(cfg.eval, reference=start)))
    raise UserError(
        f"This model was trained from {start}, which has moved or changed. Set eval.reference to the "
        "original model."
    )


class _EvaluationDone(BaseException):
    """Ends the recipe at `run.steps()`, because the code after its loop expects a trained model."""


class EvalOnlyLoop:
    """Takes the place of `TrainingLoop` under `eval_only`: it evaluates once, and yields no step."""

    def __init__(
        self,
        cfg: RunConfig,
        spec: RecipeSpec,
        logger: Logger,
        models: Models,
        rollouts: RolloutManager,
        generates: bool,
    ) -> None:
        self._job, self._logger, self._models, self._rollouts = models.job, logger, models, rollouts
        self._generates = generates
        self._given_reference = cfg.eval.reference  # the job's config may have a default in its place
        self._has_recipe_data = models.job.spec == spec  # or else the data could only be read as prompts
        self._generated = HeldOutRollouts()
        self._recipe_metrics: Metrics = {}

    @contextmanager
    def evaluate(self) -> Iterator[None]:
        """Evaluate the model around the recipe's code, which runs inside the `with` block.

        Completions are sampled and scored first. The recipe then runs until it calls `run.steps()`, and all
        the metrics are logged afterwards.
        """
        logger, models, rollouts = self._logger, self._models, self._rollouts
        shown_job = rollouts.job if self._generates else self._job
        metadata = startup_metadata(models) | {"held_out_rows": held_out_digests(shown_job)}
        logger.open(None, recipe=logger.info.recipe, config=logger.info.config, **metadata)
        logger.print_summary(summarise_run(shown_job, models, rollouts, num_steps=None))

        if self._generates:
            self._generated = generate_held_out(rollouts, step=0)
        logger.write_samples(SAMPLES, self._generated.samples)
        if self._generates:
            rollouts.check_tools(is_only_step=True)

        try:
            yield
        except _EvaluationDone:
            pass
        except Exception as error:  # a recipe may count on having an optimizer, or steps
            is_essential = self._given_reference or self._job.cfg.teachers
            if is_essential or not failed_on_all_ranks(models.ranks, error):
                raise
            if self._has_recipe_data:
                logger.console.say(
                    f"{NO_RECIPE_METRICS} It raised {type(error).__name__}: {first_line(error)}"
                )

        metrics = self._complete_recipe_metrics() if self._has_recipe_data else {}
        logger.write({"step": 0} | self._generated.metrics | metrics)
        if self._generated.samples:
            logger.console.say(f"The completions are in {logger.info.folder / SAMPLES}")

    def steps(
        self, evaluate: ExamplesMetricFn | None, evaluate_batch: BatchMetricFn | None
    ) -> Iterator[Step]:
        """Call the recipe's evaluation functions, then raise `_EvaluationDone` to skip its training."""
        if self._has_recipe_data:
            self._recipe_metrics = compute_recipe_metrics(
                self._job, evaluate, evaluate_batch, self._generated.rollouts
            )
        raise _EvaluationDone

    def _complete_recipe_metrics(self) -> Metrics:
        """Return the recipe's metrics plus the standard ones for its kind of data, such as held-out loss.

        Also print which reference model the evaluation used, if any.
        """
        job, metrics, say = self._job, self._recipe_metrics, self._logger.console.say
        used_reference = metrics and self._models.has_reference
        if self._given_reference:
            if not used_reference:
                raise UserError(
                    "eval.reference needs a recipe whose evaluation uses a reference model, as dpo.py's does "
                    "with every loss but SimPO and ORPO."
                )
        elif used_reference and job.cfg.eval.reference:
            say(f"The reference is {job.cfg.eval.reference}, which this model was trained from.")
        elif used_reference:
            say(
                "The model is its own reference here. To compare it with the one that it was trained from, "
                "set eval.reference=<that model>."
            )
        # On preference pairs, the default metrics have the same names as DPO's own, so compute them only if
        # the recipe returned none.
        default_fn = default_metric_fn(job, self._models.policy)
        if default_fn and not (metrics and job.spec.paired):
            return compute_recipe_metrics(job, default_fn, None, {}) | metrics
        return metrics
