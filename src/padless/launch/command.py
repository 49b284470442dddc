"""Runs a recipe from the command line through `hydra.main`, as a single run or as a sweep of several."""

import io
import os
import signal
import sys
from contextlib import ExitStack, redirect_stderr, redirect_stdout
from dataclasses import replace
from functools import partial
from typing import Any

import hydra
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from padless.config.defaults import register_defaults
from padless.launch.arguments import CommandLine
from padless.launch.compose import read_invocation, register_run_folder, remove_if_empty, resolve_job, run_job
from padless.launch.error_reporting import report_to_caller
from padless.launch.plugins import ON_SWEEP_START, Dispatch, run_dispatched
from padless.launch.process import exit_on_error, handle_stop_signals, prepare_process, watch_peers
from padless.launch.recipe import Recipe
from padless.launch.sweep import Sweep, has_finished
from padless.launch.typos import check_for_typos
from padless.logging.headline import read_headline
from padless.parallel.ranks import Ranks
from padless.paths import bundled
from padless.run.invocation import Invocation


def run_command(recipe: Recipe[Any], command_line: CommandLine) -> None:
    """Run the job or the sweep that `sys.argv` describes, and exit with a non-zero status on failure."""
    if command_line.only_prints:
        os.environ["ACCELERATE_USE_CPU"] = "true"  # printing must work even if the GPU does not
    with exit_on_error(None):
        prepare_process()
        # Do not claim a GPU for a sweep yet: a Hydra launcher plugin may run all its jobs in other processes.
        may_dispatch = command_line.is_sweep and "WORLD_SIZE" not in os.environ
        ranks = None if may_dispatch else Ranks()
    if ranks:
        watch_peers(ranks)
    if "WORLD_SIZE" in os.environ:  # a single process has checked before its imports
        with exit_on_error(ranks):
            check_for_typos(recipe, command_line)
    register_defaults(recipe.schema)
    register_run_folder(command_line, ranks)

    task, is_main = _HydraTask(recipe, command_line, ranks), not ranks or ranks.is_main
    interrupted, token = True, ON_SWEEP_START.set(task.start_sweep)
    try:
        with ExitStack() as silence:
            if not is_main:  # every rank would print the same config error, or the same help
                silence.enter_context(redirect_stdout(io.StringIO()))
                silence.enter_context(redirect_stderr(io.StringIO()))
            hydra.main(str(bundled("conf")), recipe.config_name, version_base="1.3")(task)()
        interrupted = False
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    finally:
        ON_SWEEP_START.reset(token)
        if is_main:
            task.sweep.finish(interrupted)
        if task.ranks:
            task.ranks.leave()
    if task.sweep.num_failed or task.sweep.was_stopped:
        sys.exit(1)


class _HydraTask:
    """The function that Hydra calls for each job, with the state that the jobs of a sweep share."""

    def __init__(self, recipe: Recipe[Any], command_line: CommandLine, ranks: Ranks | None) -> None:
        self.__wrapped__ = recipe.train  # Hydra names the job after this function's file
        self.recipe, self.command_line, self.ranks = recipe, command_line, ranks
        self.sweep = Sweep(command_line.overrides)
        self.dispatch: Dispatch | None = None
        self._stderr = sys.stderr  # a job's error is shown on any rank, unlike Hydra's own

    def start_sweep(self, hydra_cfg: Any) -> None:
        with redirect_stderr(self._stderr), exit_on_error(self.ranks):
            self.dispatch = Dispatch.from_config(hydra_cfg)
            self.sweep.start(hydra_cfg, self.dispatch.state if self.dispatch else None)
            if self.dispatch:
                self.dispatch.prepare(self.recipe.script)
            else:
                self.ranks = self.ranks or Ranks()

    def __call__(self, raw: DictConfig) -> float | None:
        ranks = self.ranks or Ranks()
        invocation, metric = read_invocation(self.recipe, self.command_line, ranks), None
        with redirect_stderr(self._stderr), exit_on_error(ranks), self.sweep.job(invocation, ranks):
            if ranks.is_main:
                report_to_caller("folder", str(invocation.folder))
            metric = _run_hydra_job(self.recipe, raw, invocation, ranks)
        return metric

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle as a function that runs one job, since a launcher plugin sends it to another process."""
        return partial, (_run_in_plugin_process, self.recipe, self.command_line, self.dispatch)


def _run_in_plugin_process(
    recipe: Recipe[Any], command_line: CommandLine, dispatch: Dispatch, raw: DictConfig
) -> float | None:
    sys.argv = [command_line.program, *command_line.arguments]  # W&B records it, and a recipe may read it
    invocation = read_invocation(recipe, command_line, None)
    job_number = HydraConfig.get().job.num
    return run_dispatched(dispatch, job_number, raw, invocation, partial(_run_hydra_job, recipe))


def _run_hydra_job(
    recipe: Recipe[Any], raw: DictConfig, invocation: Invocation, ranks: Ranks
) -> float | None:
    """Run one Hydra job. In a sweep, return its main eval metric, for a sweeper such as Optuna to use."""
    invocation = replace(invocation, stop_on_signals=handle_stop_signals)
    with remove_if_empty(invocation.folder):  # Hydra creates it before the config is validated
        if not has_finished(invocation, ranks):
            run_job(recipe, resolve_job(recipe, raw, invocation, ranks))
    if not invocation.sweep:
        return None
    # Every rank runs its own Hydra sweeper, so all need the same result to choose the same next job.
    headline = read_headline(invocation.folder) if ranks.is_main else None
    return ranks.gather(headline.value if headline else None)[0]
