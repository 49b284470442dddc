"""From a config to a `Run`. Start here to follow what happens before the first step."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from padless.config import GenerateConfig, RunConfig
from padless.errors import UserError
from padless.logging.logger import Logger
from padless.model.validation import refuse_requantization
from padless.parallel.ranks import Ranks, resolve_shard_size
from padless.paths import bundled
from padless.run.dry_run import dry_run
from padless.run.eval_only import EvalOnlyLoop, prepare_eval_jobs
from padless.run.evaluation import require_held_out_data
from padless.run.generate import OutputComplete, SampleWriter
from padless.run.invocation import Invocation, read_metadata_if_intact
from padless.run.job import fit_defaults_to_data, prepare_job
from padless.run.loop import TrainingLoop
from padless.run.memory import common_dtype, explain_out_of_memory, measure_gpu_memory, reset_memory
from padless.run.models import Models
from padless.run.recovery import save_on_failure
from padless.run.resume import (
    download_and_pin_model,
    find_config_changes,
    identify_run,
    pin_original_model,
    validate_resume_folder,
    validate_resume_or_branch,
)
from padless.run.rewards_and_envs import load_rewards_and_envs, open_rewards_and_envs
from padless.run.rollouts import RolloutManager, connect_to_vllm
from padless.run.run import Run
from padless.run.spec import RecipeSpec, validate_for_recipe
from padless.run.state import TrainState


@contextmanager
def build_run(cfg: RunConfig, spec: RecipeSpec, invocation: Invocation, ranks: Ranks) -> Iterator[Run]:
    """Build a run in this process, and yield the `Run` object that a recipe trains with.

    `spec` has the arguments of the recipe's `@recipe`, `invocation` has the run's folder and the checkpoint
    to start from, and `ranks` is the process group. A recipe's `configure` returns all four arguments:

        with build_run(*load_recipe("sft").configure(["train.max_steps=2"])) as run:
            for step in run.steps():
                ...

    Leaving the block exports the trained model. If all ranks raise an error after training has begun, a
    checkpoint is saved instead. Cheap stages come first, so that a mistake shows before the policy downloads.
    """
    if cfg.dry_run:
        raise UserError("dry_run=true builds no run. Call the recipe's `run` method instead of build_run.")

    with _start_job(cfg, spec, invocation, ranks) as logger, ExitStack() as stack:
        # 1. The `Job`: the tokenizer, the tokenised data and the sampler. A resumed run gets the model
        # revision that it began with, and its checkpoint's step counters.
        changes = find_config_changes(cfg, invocation)
        pinned_cfg = resolve_shard_size(pin_original_model(cfg, invocation, changes), ranks)
        state = TrainState(**invocation.origin.state.get("progress", {}))
        writer = None
        if isinstance(cfg, GenerateConfig):  # `padless generate`, which first claims its output file
            writer = stack.enter_context(SampleWriter(cfg, invocation, ranks, logger).open())
            job = rollout_job = writer.prepare_job(pinned_cfg, spec)
        elif cfg.eval_only:
            # To score an SFT or DPO model by reward too, the data is also loaded as prompts: `rollout_job`.
            job, rollout_job = prepare_eval_jobs(pinned_cfg, spec, invocation, logger)
        else:
            job = rollout_job = fit_defaults_to_data(prepare_job(pinned_cfg, spec), invocation)

        # 2. Each dataset's rewards and environment. Users' code starts here, in worker processes.
        rewards_and_envs = stack.enter_context(open_rewards_and_envs(rollout_job, ranks, state))
        generates = False
        if rollout_job.spec.has_rollouts:
            generates = load_rewards_and_envs(rewards_and_envs, logger, is_required=job.spec.has_rollouts)
        require_held_out_data(job, generates)

        # 3. The precision, and whether the models will fit on the GPUs.
        dtype = common_dtype(job, ranks)
        gpu = measure_gpu_memory(job, ranks, dtype)

        # 4. Download the policy's weights and digest them, the data and the user's code. A checkpoint stores
        # those digests, and a resume is refused if they differ from its checkpoint's.
        if writer:
            job = download_and_pin_model(job, invocation)
            writer.check_earlier_attempt(job)
        elif not cfg.eval_only:
            job = download_and_pin_model(job, invocation)
            _refuse_requantizing(cfg, invocation, may_download=True)
            identity = identify_run(cfg, job, invocation)
            notes = validate_resume_or_branch(state, changes, job, invocation, identity, logger.metadata)

        # 5. The policy and its optimizer, on the fast kernels that pass their start-up checks.
        models = Models(job, ranks, dtype, gpu, generates, logger.console.say)

        # 6. Generation, in this process or on vLLM servers.
        if cfg.engine.is_remote:
            stack.enter_context(connect_to_vllm(rollout_job, models, invocation, state, logger))
        rollouts = RolloutManager(rollout_job, rewards_and_envs, models, invocation.unset_keys)

        # 7. The loop behind `run.steps()`. Under `eval_only=true` it evaluates once and yields no step.
        loop: TrainingLoop | EvalOnlyLoop
        run_state: dict[str, Any] = {}
        if cfg.eval_only:
            loop = EvalOnlyLoop(cfg, spec, logger, models, rollouts, generates)
            if not writer:
                stack.enter_context(loop.evaluate())
        else:
            loop = TrainingLoop(invocation, state, identity, notes, logger, models, rollouts)
            run_state = loop.run_state
            stack.enter_context(save_on_failure(loop))
        yield Run(job, ranks, logger, models, rollouts, state, loop.steps, run_state, writer)


def run_recipe(
    cfg: RunConfig, spec: RecipeSpec, invocation: Invocation, ranks: Ranks, train: Callable[[Run], None]
) -> None:
    """Call a recipe's `train` with its run or, under `dry_run=true`, only print the run's plan."""
    if cfg.dry_run:
        with _start_job(cfg, spec, invocation, ranks) as logger:
            job = prepare_job(resolve_shard_size(cfg, ranks), spec)
            is_bundled = invocation.script.parent == bundled("recipes")  # its `loss` names all its models
            dry_run(fit_defaults_to_data(job, invocation), ranks, logger, None if is_bundled else train)
    else:
        with suppress(OutputComplete), build_run(cfg, spec, invocation, ranks) as run:
            # The recipe is skipped if `eval_only` could load the data only as prompts to score by reward.
            if run.job.spec == spec:
                train(run)


@contextmanager
def _start_job(cfg: RunConfig, spec: RecipeSpec, invocation: Invocation, ranks: Ranks) -> Iterator[Logger]:
    """Validate the config, prepare this process's memory and NCCL, and yield the run's open logger."""
    validate_resume_folder(cfg, invocation)
    validate_for_recipe(cfg, spec)
    _refuse_requantizing(cfg, invocation, may_download=cfg.eval_only)
    if cfg.engine.transfer == "nccl" and not cfg.dry_run:
        from padless.engines.vllm.nccl import prepare_nccl  # imports aiohttp, which is slow

        prepare_nccl(ranks.device, cfg.engine.urls)
    reset_memory(ranks.device)

    # `padless generate` goes on by being repeated, perhaps with the same hydra.run.dir.
    is_repeated = isinstance(cfg, GenerateConfig) and (
        read_metadata_if_intact(invocation.folder).get("recipe") == invocation.recipe
    )
    with explain_out_of_memory(cfg), Logger(cfg, invocation, ranks, is_repeated) as logger:
        yield logger
        logger.finished = True
        if invocation.sweep:
            ranks.stop_if_asked()  # a signal that came too late for this job stops the next


def _refuse_requantizing(cfg: RunConfig, invocation: Invocation, may_download: bool) -> None:
    """Stop a new run from quantizing a QLoRA run's merged model. A run that has begun may continue."""
    if not invocation.origin.state:
        for section, source in ({"model": cfg.model} | cfg.teachers).items():
            refuse_requantization(source, section, may_download)
