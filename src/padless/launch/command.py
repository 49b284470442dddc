"""`@recipe`: from a command line to a typed config and a `Run`, for one job or a sweep."""

import functools
import hashlib
import inspect
import io
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, redirect_stderr, redirect_stdout, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from padless.batch import Kind
from padless.config import RunConfig
from padless.config.defaults import register_defaults
from padless.launch.caller import report_to_caller
from padless.launch.config import resolve_config
from padless.launch.dispatched import run_dispatched
from padless.launch.plugins import ON_SWEEP, Dispatch
from padless.launch.process import exit_on_error, prepare_process, watch_peers
from padless.launch.sweep import Sweep, has_finished
from padless.logging.headline import read_headline
from padless.parallel.ranks import Ranks
from padless.paths import bundled
from padless.run.build import run_recipe
from padless.run.invocation import Invocation
from padless.run.memory import explain_out_of_memory
from padless.run.run import Run
from padless.run.spec import Declared, Trained
from padless.terminal import guard_stdout

C = TypeVar("C", bound=RunConfig)

# Set by `reading.py`, and called with the arguments of `recipe`. It does not return.
INSTEAD_OF_RUNNING: ContextVar[Callable[[type[RunConfig], str, Declared], None]] = ContextVar("instead")


def recipe(
    schema: type[C],
    config: str,
    reads: Kind | Callable[[C], Kind],
    trains: Trained = "policy",
    from_rewards: bool = True,
) -> Callable[[Callable[[C, Run], None]], Callable[[], None]]:
    """Make `train(cfg, run)` a command. `config` names a YAML file under `conf/` or `--config-dir`.

    `reads` is a shape of data, or chooses one by the settings. A recipe that generates needs a reward,
    unless it says that it does not learn `from_rewards`.
    """
    declared = Declared(reads, trains, from_rewards)

    def decorate(train: Callable[[C, Run], None]) -> Callable[[], None]:
        def command() -> None:
            if instead := INSTEAD_OF_RUNNING.get(None):
                instead(schema, config, declared)
            with guard_stdout():
                _command(_Recipe(train, schema, declared, Path(inspect.getfile(train)).resolve()), config)

        return command

    return decorate


@dataclass(frozen=True)
class _Recipe:
    train: Callable[[Any, Run], None]
    schema: type[RunConfig]
    declared: Declared
    script: Path

    def run(self, raw: DictConfig, launch: Invocation, ranks: Ranks) -> float | None:
        """Returns the held-out figure, for a sweeper to optimise."""
        with _tidying(launch.folder):
            if not has_finished(launch, ranks):
                cfg, launch = resolve_config(self.schema, raw, launch, ranks, self.declared.from_rewards)
                with explain_out_of_memory(cfg):
                    run_recipe(
                        cfg, self.declared.needs(cfg), launch, ranks, functools.partial(self.train, cfg)
                    )
        # Each rank has a sweeper of its own, and they must all choose the same next job.
        figure = read_headline(launch.folder) if launch.sweep and ranks.is_main else None
        return ranks.gather(figure.value if figure else None)[0] if launch.sweep else None

    def launch(self, gather: Callable[[Path], list[Path]], ranks: int) -> Invocation:
        state: Any = HydraConfig.get()
        sweep = Path(state.sweep.dir).resolve() if state.mode == RunMode.MULTIRUN else None
        folder = gather(Path(state.runtime.output_dir))[0]
        overrides: Any = OmegaConf.to_container(state.overrides.task)  # as typed, with nothing resolved
        return Invocation(state.job.name, overrides, folder, sweep, self.script, ranks)

    def run_dispatched(self, dispatch: Dispatch, raw: DictConfig) -> float | None:
        launch = self.launch(lambda folder: [folder], 1)
        return run_dispatched(dispatch, HydraConfig.get().job.num, raw, launch, self.run)


class _Task:
    """What Hydra calls for each job. A launcher plugin pickles it, and so gets only what can travel."""

    def __init__(self, recipe: _Recipe, ranks: Ranks | None) -> None:
        self.__wrapped__ = recipe.train  # Hydra names the job after the file that this comes from
        self.recipe, self.ranks, self.sweep, self._stderr = recipe, ranks, Sweep(), sys.stderr

    def begin_sweep(self, hydra: Any) -> None:
        with redirect_stderr(self._stderr), exit_on_error(self.ranks):
            self.sweep.begin(hydra)
            if self.sweep.dispatch:
                self.sweep.dispatch.prepare(self.recipe.script)
            else:
                self.ranks = self.ranks or Ranks()

    def __call__(self, raw: DictConfig) -> float | None:
        ranks = self.ranks or Ranks()
        launch, figure = self.recipe.launch(ranks.gather, ranks.size), None
        with redirect_stderr(self._stderr), exit_on_error(ranks), self.sweep.job(launch, ranks):
            if ranks.is_main:
                report_to_caller("folder", str(launch.folder))
            figure = self.recipe.run(raw, launch, ranks)
        return figure

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (self.recipe.run_dispatched, self.sweep.dispatch)


def _command(recipe: _Recipe, config: str) -> None:
    if {"--help", "-h", "--cfg", "-c"} & {argument.partition("=")[0] for argument in sys.argv}:
        os.environ["ACCELERATE_USE_CPU"] = "true"  # printing needs no GPU, let alone a working one
    with exit_on_error(None):
        prepare_process()
        # A sweep takes no device yet: a launcher plugin may run all its jobs elsewhere.
        may_dispatch = {"-m", "--multirun"} & set(sys.argv) and "WORLD_SIZE" not in os.environ
        ranks = None if may_dispatch else Ranks()
    if ranks:
        watch_peers(ranks)
    task, is_main = _Task(recipe, ranks), not ranks or ranks.is_main
    register_defaults(recipe.schema)
    register_folders(ranks)
    quiet = io.StringIO()  # all ranks would print the same config error, or the same help
    interrupted, token = True, ON_SWEEP.set(task.begin_sweep)
    try:
        with (
            nullcontext() if is_main else redirect_stderr(quiet),
            nullcontext() if is_main else redirect_stdout(quiet),
        ):
            hydra.main(str(bundled("conf")), config, version_base="1.3")(task)()
        interrupted = False
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    finally:
        ON_SWEEP.reset(token)
        if is_main:
            task.sweep.end(interrupted)
        if task.ranks:
            task.ranks.leave()
    if task.sweep.failed or task.sweep.stopped:
        sys.exit(1)


def register_folders(ranks: Ranks | None) -> None:
    """`${run_folder:<parent>,<checkpoint.resume>}`: the same on all ranks, whatever their clocks say."""
    own = f"{time.strftime('%Y-%m-%d_%H-%M-%S')}_{os.urandom(2).hex()}"
    stamp = ranks.gather(own)[0] if ranks else own
    # A requeued job may find its servers on other machines.
    naming = sorted(
        each for each in sys.argv[1:] if not each.startswith(("checkpoint.accept_", "engine.url="))
    )
    command = hashlib.sha256(repr(naming).encode()).hexdigest()[:10]

    def run_folder(parent: str, resume: str | None) -> str:
        if resume == "auto":  # a requeued job repeats its command, and so finds its folder
            return f"{parent}/auto_{command}"
        return resume if resume and Path(resume).is_dir() else f"{parent}/{stamp}"

    OmegaConf.register_new_resolver("run_folder", run_folder, replace=True)


@contextmanager
def _tidying(folder: Path) -> Iterator[None]:
    """Hydra makes the folder before the config is checked. A run that never began leaves none behind."""
    try:
        yield
    finally:
        with suppress(OSError):
            folder.rmdir()
