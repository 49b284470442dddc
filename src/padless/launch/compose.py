"""The settings that a recipe's command line stands for, read without running it or making its folder."""

import runpy
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn, cast

from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra._internal.hydra import Hydra
from hydra._internal.utils import create_config_search_path, get_args_parser
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import OmegaConf, open_dict

from padless.config import RunConfig
from padless.config.defaults import register_defaults
from padless.config.tree import omegaconf_errors
from padless.config.typed import override_key
from padless.errors import UserError
from padless.launch.command import INSTEAD_OF_RUNNING, register_folders
from padless.launch.config import resolve_config
from padless.parallel.ranks import Ranks
from padless.paths import bundled
from padless.run.invocation import Invocation
from padless.run.resume import changed_settings, pin_original_model
from padless.run.spec import Declared


@dataclass(frozen=True)
class ComposedJobs:
    jobs: list[RunConfig]  # several in a sweep
    arguments: list[str]  # the recipe's, with engine=vllm if nothing chose an engine
    generates: bool


class _Done(BaseException):
    """Leaves the recipe's file, whatever comes after its call."""


class _Alone:
    """In place of `Ranks`, which would take a device."""

    def gather(self, value: Any) -> list[Any]:
        return [value]


def compose_for_vllm(script: Path, arguments: list[str]) -> ComposedJobs:
    """The file runs as far as its call of the recipe, since only it knows its schema and its config."""

    def read(schema: type[RunConfig], config: str, declared: Declared) -> NoReturn:
        register_defaults(schema)
        try:
            with omegaconf_errors():
                jobs = list(_jobs(script, schema, config))
        except HydraException as error:
            raise UserError(str(error).partition("Config search path:")[0].strip()) from error
        finally:
            GlobalHydra.instance().clear()
        generates = any(declared.needs(cfg).rollouts or cfg.eval_only for cfg in jobs)
        raise _Done(ComposedJobs(jobs, sys.argv[1:], generates))

    before, token = (sys.argv, sys.path), INSTEAD_OF_RUNNING.set(read)
    sys.argv, sys.path = [str(script), *arguments], [str(script.resolve().parent), *sys.path]
    try:
        runpy.run_path(str(script), run_name="__main__")
    except _Done as done:
        return cast(ComposedJobs, done.args[0])
    finally:
        sys.argv, sys.path = before
        INSTEAD_OF_RUNNING.reset(token)
    raise UserError(f"{script} calls no function that is marked with @recipe.")


def _jobs(script: Path, schema: type[RunConfig], config: str) -> Iterator[RunConfig]:
    """As `hydra.main` composes them. It would also make folders, where a run may be starting."""
    flags, alone = get_args_parser().parse_args(), cast(Ranks, _Alone())
    hydra = Hydra.create_main_hydra2(script.stem, _search_path(flags))
    name, overrides = flags.config_name or config, flags.overrides
    first = hydra.compose_config(name, overrides, RunMode.MULTIRUN, validate_sweep_overrides=False)
    mode = RunMode.MULTIRUN if flags.multirun else first.hydra.mode or RunMode.RUN
    if first.engine.name == "local" and not {"engine", "engine.name"} & set(map(override_key, overrides)):
        # Hydra takes its overrides side by side.
        sys.argv.insert(sys.argv.index(overrides[0], 1) if overrides else len(sys.argv), "engine=vllm")
        overrides = ["engine=vllm", *overrides]
    whole = hydra.compose_config(name, overrides, mode)
    register_folders(alone)

    is_sweep = mode == RunMode.MULTIRUN
    for number, job in enumerate(_swept(hydra, whole) if is_sweep else [whole]):
        state = job.hydra
        with open_dict(state):
            state.job.id = state.job.num = number
        HydraConfig.instance().set_config(job)
        sweep = Path(state.sweep.dir).resolve() if is_sweep else None
        folder = sweep / str(state.sweep.subdir) if sweep else Path(state.run.dir).resolve()
        OmegaConf.set_readonly(state, False)
        state.runtime.output_dir = str(folder)
        HydraConfig.instance().set_config(job)
        typed: Any = OmegaConf.to_container(state.overrides.task)
        launch = Invocation(state.job.name, typed, folder, sweep, script.resolve(), 1)
        raw = OmegaConf.masked_copy(job, [str(key) for key in job if key != "hydra"])
        cfg, launch = resolve_config(schema, raw, launch, alone)
        yield pin_original_model(cfg, launch, changed_settings(cfg, launch))


def _search_path(flags: Any) -> Any:
    search_path = create_config_search_path(flags.config_path or str(bundled("conf")))
    if flags.config_dir:
        if not (folder := Path(flags.config_dir).absolute()).is_dir():
            raise UserError(f"--config-dir: there is no folder {folder}.")
        search_path.prepend("command-line", f"file://{folder}", SearchPathQuery(provider="schema"))
    return search_path


def _swept(hydra: Hydra, whole: Any) -> list[Any]:
    in_config = [f"{key}={values}" for key, values in (whole.hydra.sweeper.get("params") or {}).items()]
    typed: Any = OmegaConf.to_container(whole.hydra.overrides.task)
    parsed = OverridesParser.create(hydra.config_loader).parse_overrides(in_config + typed)
    (jobs,) = BasicSweeper.split_arguments(parsed, None)
    return [hydra.config_loader.load_sweep_config(whole, overrides) for overrides in jobs]
