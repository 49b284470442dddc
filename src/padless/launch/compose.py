"""Turns a recipe's arguments into a typed, validated config, including what it takes from a checkpoint.

`compose_run` and `compose_for_vllm` use Hydra's compose API, because `hydra.main` reads `sys.argv`, creates
folders and exits on an error. Every way of starting a run then goes through `resolve_config`.
"""

import hashlib
import itertools
import os
import shlex
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict, read_write

from padless.config import OptimizerConfig, RunConfig, validate
from padless.config.defaults import apply_defaults, is_computed_default
from padless.config.env import BUILT_IN_PREFIX
from padless.config.sources import SETS, SOURCES
from padless.config.tree import (
    iter_leaves,
    omegaconf_errors,
    override_key,
    resolve_interpolations,
    to_dataclass,
)
from padless.errors import UserError, first_line
from padless.launch.arguments import CONFIG_FLAGS, SWEEP_FLAGS, CommandLine
from padless.launch.error_reporting import CALLER_FOLDER
from padless.launch.process import configure_hugging_face
from padless.launch.recipe import Recipe, load_recipe
from padless.launch.recipe_schema import (
    initialize_hydra,
    list_swept_overrides,
    parse_overrides,
    without_sweeps,
)
from padless.launch.torchrun import SERVER_OPTIONS, SERVER_URLS
from padless.launch.typos import check_for_typos
from padless.launch.unread_keys import refuse_unread_keys
from padless.parallel.ranks import Ranks
from padless.run.build import run_recipe
from padless.run.invocation import Invocation, find_resume_point
from padless.run.resume import find_config_changes, pin_original_model
from padless.run.spec import RecipeSpec

C = TypeVar("C", bound=RunConfig)

# A checkpoint may be untrusted, so a new run started from it never inherits config keys that make code run.
# These are suffixes, so they also match keys such as `data.sources.math.reward.path`.
KEYS_THAT_RUN_CODE = ("reward.path", "env.path", "trust_remote_code", "_target_")
# Prefixes of the config keys that a new run never inherits from the checkpoint that it starts from.
NOT_INHERITED = (
    "checkpoint.resume",
    "checkpoint.branch",
    "checkpoint.accept",
    "engine.url",
    "logger",
    "hydra",
)
# When a new run from a checkpoint chooses one of these options, inherited keys with this prefix are invalid.
KEYS_REFUSED_BY_OPTION = {
    "engine=local": "engine.",
    "distributed=fsdp": "distributed.shard_size",
    "distributed=ddp": "distributed.",
}


class RunSetup(NamedTuple, Generic[C]):
    """The arguments of `build_run`, in its order."""

    cfg: C
    spec: RecipeSpec
    invocation: Invocation
    ranks: Ranks


@dataclass(frozen=True)
class ComposedJobs:
    """The configs of all the jobs that a command line would run, for choosing a vLLM server's flags."""

    jobs: list[RunConfig]  # several in a sweep
    arguments: list[str]  # the recipe's, with engine=vllm added if nothing chose an engine
    generates: bool  # whether any job samples completions


def compose_run(recipe: Recipe[C], command_line: CommandLine) -> RunSetup[C]:
    """Compose and validate the config of a single run in this process."""
    if command_line.other_flags:
        raise UserError(
            f"A run inside a Python process takes no {min(command_line.other_flags)}. Its flags are "
            f"{', '.join(CONFIG_FLAGS)}. For a sweep, start each run in a loop."
        )
    configure_hugging_face()
    ranks = Ranks()
    register_run_folder(command_line, ranks)
    with initialize_hydra(recipe, command_line) as config_name:
        raw = _compose_job(config_name, command_line.overrides)
        return resolve_job(recipe, raw, read_invocation(recipe, command_line, ranks), ranks)


def resolve_job(recipe: Recipe[C], raw: DictConfig, invocation: Invocation, ranks: Ranks) -> RunSetup[C]:
    """Turn the config that Hydra composed into a typed, validated one."""
    cfg, invocation = resolve_config(recipe, raw, invocation, ranks)
    refuse_unread_keys(recipe, cfg, invocation)
    return RunSetup(cfg, recipe.spec(cfg), invocation, ranks)


def run_job(recipe: Recipe[C], setup: RunSetup[C]) -> None:
    """Build the run and call the recipe's function with it."""
    run_recipe(*setup, partial(recipe.train, setup.cfg))


@contextmanager
def remove_if_empty(folder: Path) -> Iterator[None]:
    """On leaving the `with` block, remove the run's folder if it is empty, as after a mistyped command."""
    try:
        yield
    finally:
        with suppress(OSError):
            folder.rmdir()


def read_invocation(recipe: Recipe[Any], command_line: CommandLine, ranks: Ranks | None) -> Invocation:
    """Collect the overrides, output folder and restart command of the job that Hydra is running.

    `ranks` is None in a single process that has not claimed a GPU.
    """
    hydra_cfg: Any = HydraConfig.get()
    sweep = Path(hydra_cfg.sweep.dir).resolve() if hydra_cfg.mode == RunMode.MULTIRUN else None
    folder, world_size = Path(hydra_cfg.runtime.output_dir), 1
    if ranks:
        folder, world_size = ranks.gather(folder)[0], ranks.size
    overrides: Any = OmegaConf.to_container(hydra_cfg.overrides.task)  # as typed, with nothing resolved
    command = None if CALLER_FOLDER in os.environ else _restart_command(command_line, world_size)
    return Invocation(hydra_cfg.job.name, overrides, folder, sweep, recipe.script, world_size, command)


def _restart_command(command_line: CommandLine, world_size: int) -> tuple[str, ...]:
    """Return the command, without overrides, that would start this recipe again with the same processes."""
    program = command_line.program
    words = ["python", program] if program.endswith(".py") else program.split()
    if "LOCAL_RANK" in os.environ:
        nproc = int(os.environ.get("LOCAL_WORLD_SIZE", world_size))
        words = ["padless", "launch", f"--nproc={nproc}"]
        if world_size > nproc:  # each machine adds its own --node-rank, unless Slurm supplies it
            words += [f"--nnodes={world_size // nproc}", f"--master-addr={os.environ.get('MASTER_ADDR')}"]
        words += [*shlex.split(os.environ.get(SERVER_OPTIONS, "")), program]
    return (*words, *itertools.chain(*command_line.config_flags.items()))


def register_run_folder(command_line: CommandLine, ranks: Ranks | None = None) -> None:
    """Register the resolver `${run_folder:<parent>,<checkpoint.resume>}`, which names a run's folder.

    All ranks use the main rank's timestamp. Under `checkpoint.resume=auto` the name is a digest of the
    arguments, so a requeued job, which repeats its command, finds its folder again.
    """
    timestamp = f"{time.strftime('%Y-%m-%d_%H-%M-%S')}_{os.urandom(2).hex()}"
    if ranks:
        timestamp = ranks.gather(timestamp)[0]
    ignored = ("checkpoint.accept_", "engine.url=")  # a requeued job's servers may be on other machines
    arguments = sorted(argument for argument in command_line.arguments if not argument.startswith(ignored))
    digest = hashlib.sha256(repr(arguments).encode()).hexdigest()[:10]

    def run_folder(parent: str, resume: str | None) -> str:
        if resume == "auto":
            return f"{parent}/auto_{digest}"
        return resume if resume and Path(resume).is_dir() else f"{parent}/{timestamp}"

    OmegaConf.register_new_resolver("run_folder", run_folder, replace=True)


def compose_for_vllm(script: Path, arguments: list[str]) -> ComposedJobs:
    """Compose the config of each run that a command line would start, to choose a vLLM server's flags.

    It adds `engine=vllm` if no engine is chosen, and neither claims a GPU nor creates a folder.
    """
    recipe, command_line = load_recipe(script), CommandLine.parse(str(script), arguments)
    if unknown := command_line.other_flags - {*SWEEP_FLAGS, "--run", "-r"}:
        raise UserError(f"A recipe has no flag {min(unknown)}. Put vLLM's own flags after `--`.")
    check_for_typos(recipe, command_line)

    with initialize_hydra(recipe, command_line) as config_name:
        shared = hydra.compose(config_name, without_sweeps(command_line.overrides), return_hydra_config=True)
        given_keys = set(map(override_key, command_line.overrides))
        if shared.engine.name == "local" and not {"engine", "engine.name"} & given_keys:
            # Hydra accepts no flag between two overrides.
            first = arguments.index(command_line.overrides[0]) if command_line.overrides else len(arguments)
            arguments = [*arguments[:first], "engine=vllm", *arguments[first:]]
            command_line = CommandLine.parse(str(script), arguments)
        register_run_folder(command_line)

        overrides_by_job: dict[int | None, list[str]] = {None: command_line.overrides}
        if command_line.is_sweep or shared.hydra.mode == RunMode.MULTIRUN:
            in_yaml = [
                f"{key}={values}" for key, values in (shared.hydra.sweeper.get("params") or {}).items()
            ]
            overrides_by_job = dict(enumerate(_expand_sweep(in_yaml + command_line.overrides)))

        jobs, generates = [], False
        for job_number, overrides in overrides_by_job.items():
            raw = _compose_job(config_name, overrides, job_number)
            invocation = read_invocation(recipe, command_line, None)
            cfg, invocation = resolve_config(recipe, raw, invocation, None)
            jobs.append(pin_original_model(cfg, invocation, find_config_changes(cfg, invocation)))
            generates = generates or recipe.spec(cfg).generates(cfg.eval_only)
    return ComposedJobs(jobs, arguments, generates)


def _compose_job(config_name: str, overrides: list[str], job_number: int | None = None) -> DictConfig:
    """Compose one job's config and make it Hydra's current job. Only a sweep's jobs have a number."""
    job = hydra.compose(config_name, overrides, return_hydra_config=True)
    hydra_cfg = job.hydra
    if job_number is None and hydra_cfg.mode == RunMode.MULTIRUN:
        raise UserError("hydra.mode=MULTIRUN needs the command line. In Python, start each run in a loop.")
    if job_number is not None:
        hydra_cfg.mode = RunMode.MULTIRUN
        hydra_cfg.job.id = hydra_cfg.job.num = job_number
    HydraConfig.instance().set_config(job)  # a folder's name may refer to ${hydra:...}
    folder = hydra_cfg.run.dir if job_number is None else f"{hydra_cfg.sweep.dir}/{hydra_cfg.sweep.subdir}"
    with read_write(hydra_cfg), open_dict(hydra_cfg):
        hydra_cfg.runtime.output_dir = os.path.abspath(folder)  # noqa: PTH100
    HydraConfig.instance().set_config(job)
    return OmegaConf.masked_copy(job, [str(key) for key in job if key != "hydra"])


def _expand_sweep(overrides: list[str]) -> list[list[str]]:
    """Return each job's overrides, in the order in which Hydra's basic sweeper runs the jobs."""
    values_by_key = {}
    for override in parse_overrides(overrides):
        key = override.get_key_element()
        if not override.is_sweep_override():
            values_by_key[key] = [f"{key}={override.get_value_element_as_str()}"]
        elif override.is_discrete_sweep():
            values_by_key[key] = list_swept_overrides(override)
        else:
            raise UserError(f"Cannot start vLLM for {override.input_line}: list the swept values instead.")
    return [list(job) for job in itertools.product(*values_by_key.values())]


def resolve_config(
    recipe: Recipe[C], raw: DictConfig, invocation: Invocation, ranks: Ranks | None
) -> tuple[C, Invocation]:
    """Convert Hydra's config to the validated dataclass, and find the checkpoint to start from, if any.

    Return the config, and `invocation` with that checkpoint and the config to save filled in. Keys that the
    user left at their defaults keep the checkpoint's values. With `checkpoint.branch` (a new run from another
    run's checkpoint), the other run's overrides are inherited too. `ranks` is None in a single process that
    has not claimed a GPU.
    """
    with omegaconf_errors():
        resume, branch = raw.checkpoint.resume, raw.checkpoint.branch
        origin = find_resume_point(invocation.folder, resume, branch)
        if ranks:
            origin = ranks.gather(origin)[0]
        if origin.is_branch and origin.state["recipe"] != invocation.recipe:
            raise UserError(
                f"checkpoint.branch must use its checkpoint's recipe, {origin.state['recipe']}. "
                f"To start {invocation.recipe} from those weights, "
                "give model.name_or_path the folder that `padless export` makes."
            )
        if branch:
            overrides = _inherit_overrides(origin.state["overrides"], invocation.overrides)
            invocation, raw = replace(invocation, overrides=overrides), _compose_branch(overrides)

        unresolved: Any = OmegaConf.to_container(raw)
        overridden = set(map(override_key, invocation.overrides))
        unset_keys = apply_defaults(
            unresolved, origin.state.get("config", {}), overridden, recipe.from_rewards
        )
        if urls := os.environ.get(SERVER_URLS, "").split():
            unresolved["engine"]["url"] = urls if len(urls) > 1 else urls[0]
        if invocation.sweep and resume == "auto" and (raw.dry_run or raw.eval_only):
            unresolved["checkpoint"]["resume"] = None  # a job that saves no checkpoint starts again
        # This checks the keys against the schema again, because `+key=value` bypasses Hydra's check.
        cfg = to_dataclass(recipe.schema, resolve_interpolations(unresolved))
    validate(cfg)

    stored = asdict(cfg)
    if "oc.env" in str(unresolved):  # the variable may be a secret, and any interpolation may lead to it
        stored = _restore_interpolations(stored, unresolved)
    return cfg, replace(invocation, config=stored, origin=origin, unset_keys=unset_keys)


def _inherit_overrides(original: list[str], new: list[str]) -> list[str]:
    """Return the overrides for a new run from a checkpoint: its `original` ones that apply, then `new`."""
    new_keys = set(map(override_key, new))
    dropped = (*NOT_INHERITED, *(keys for option, keys in KEYS_REFUSED_BY_OPTION.items() if option in new))
    if _optimizer_choice(new) and _optimizer_choice(new) != _optimizer_choice(original):
        # The old optimizer's own settings would not suit the new one.
        original = [override for override in original if not _is_for_one_optimizer(override)]
    inherited = [
        override
        for override in original
        if override_key(override) not in new_keys and not override_key(override).startswith(dropped)
    ]
    if unsafe := [override for override in inherited if "${" in override or _runs_code(override)]:
        raise UserError(
            "checkpoint.branch does not inherit settings that run code or read environment variables. "
            f"If you trust the checkpoint, add {' '.join(unsafe)}"
        )

    # A new `data.sources.x={...}` must come before an inherited `data.sources.x.weight=2` that edits it.
    first, last = [], []
    for override in new:
        key = override_key(override)
        has_inherited_keys = any(override_key(other).startswith(f"{key}.") for other in inherited)
        if key.startswith((SOURCES, SETS)) and has_inherited_keys:
            first.append(override)
        else:
            last.append(override)
    return [*first, *inherited, *last]


def _is_for_one_optimizer(override: str) -> bool:
    section, _, key = override_key(override).partition(".")
    return section == "optimizer" and key.partition(".")[0] not in OptimizerConfig.SHARED_KEYS


def _optimizer_choice(overrides: list[str]) -> set[str]:
    """Return the values of the overrides that say which optimizer to use."""
    keys = ("optimizer", "optimizer.name", "optimizer._target_")
    return {override.partition("=")[2] for override in overrides if override_key(override) in keys}


def _runs_code(override: str) -> bool:
    """Return whether an override might make a user's code run. When in doubt, return True."""
    key, value = override_key(override), override.partition("=")[2].strip()
    settings = {key: value}
    if value.startswith("{"):
        if not key.startswith((SOURCES, SETS, "optimizer.")):
            return True
        try:
            mapping = OverridesParser.create().parse_override(override).value()
        except HydraException:
            return True
        settings = {".".join(path): str(leaf) for path, leaf in iter_leaves({key: mapping})}
    for name, text in settings.items():
        is_built_in_env = name.endswith("env.path") and text.startswith(BUILT_IN_PREFIX)
        if name.endswith(KEYS_THAT_RUN_CODE) and not is_built_in_env:
            return True
    return False


def _compose_branch(overrides: list[str]) -> DictConfig:
    try:
        return hydra.compose(HydraConfig.get().job.config_name, overrides)
    except HydraException as error:
        raise UserError(
            f"The overrides inherited through checkpoint.branch are invalid: {first_line(error)}"
        ) from error


def _restore_interpolations(resolved: Any, unresolved: Any) -> Any:
    """Return `resolved` with each of the user's `${...}` interpolations put back as it was written."""
    if isinstance(resolved, dict) and isinstance(unresolved, dict):
        return {key: _restore_interpolations(value, unresolved.get(key)) for key, value in resolved.items()}
    return unresolved if "${" in str(unresolved) and not is_computed_default(unresolved) else resolved
