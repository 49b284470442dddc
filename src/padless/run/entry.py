"""`@recipe`: from a command line to a typed config and a `Run`, for one job or a sweep."""

import functools
import hashlib
import inspect
import io
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, redirect_stderr, redirect_stdout, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any, TypeVar

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from padless.batch import Kind
from padless.config import RunConfig
from padless.config.defaults import register_defaults
from padless.needs import Declared, Trained
from padless.parallel.ranks import Ranks
from padless.paths import bundled
from padless.run.faults import ending_all_ranks, explaining_memory, watch_peers
from padless.run.launch import Launch
from padless.run.modes import execute
from padless.run.process import prepare_process
from padless.run.run import Run
from padless.run.settings import settle
from padless.run.sweep import Sweep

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
            if {"--help", "-h", "--cfg", "-c"} & {argument.partition("=")[0] for argument in sys.argv}:
                os.environ["ACCELERATE_USE_CPU"] = "true"  # printing needs no GPU, let alone a working one
            with ending_all_ranks(None):
                prepare_process()
                ranks = Ranks()
            watch_peers(ranks)
            stderr, sweep = sys.stderr, Sweep(ranks)

            @functools.wraps(train)  # Hydra names the job after the file that this comes from
            def job(raw: DictConfig) -> None:
                launch = _launch(train, ranks)
                with (
                    redirect_stderr(stderr),
                    ending_all_ranks(ranks),
                    sweep.job(launch),
                    _tidying(launch.folder),
                ):
                    if not sweep.has_finished(launch):
                        cfg, launch = settle(schema, raw, launch, ranks)
                        with explaining_memory(cfg):
                            execute(cfg, declared.needs(cfg), launch, ranks, functools.partial(train, cfg))

            register_defaults(schema)
            register_folders(ranks)
            quiet = io.StringIO()  # all ranks would print the same config error, or the same help
            interrupted = True
            try:
                with (
                    nullcontext() if ranks.is_main else redirect_stderr(quiet),
                    nullcontext() if ranks.is_main else redirect_stdout(quiet),
                ):
                    hydra.main(str(bundled("conf")), config, version_base="1.3")(job)()
                interrupted = False
            finally:
                sweep.end(interrupted)
                ranks.leave()
            if sweep.failed:
                sys.exit(1)

        return command

    return decorate


def register_folders(ranks: Ranks) -> None:
    """`${run_folder:<parent>,<checkpoint.resume>}`: the same on all ranks, whatever their clocks say."""
    stamp = ranks.gather(f"{time.strftime('%Y-%m-%d_%H-%M-%S')}_{os.urandom(2).hex()}")[0]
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


def _launch(train: Callable[..., None], ranks: Ranks) -> Launch:
    state: Any = HydraConfig.get()
    sweep = Path(state.sweep.dir).resolve() if state.mode == RunMode.MULTIRUN else None
    folder = ranks.gather(Path(state.runtime.output_dir))[0]
    overrides: Any = OmegaConf.to_container(state.overrides.task)  # as typed, with nothing resolved
    return Launch(
        state.job.name, overrides, folder, sweep, Path(inspect.getfile(train)).resolve(), ranks.size
    )


@contextmanager
def _tidying(folder: Path) -> Iterator[None]:
    """Hydra makes the folder before the config is checked. A run that never began leaves none behind."""
    try:
        yield
    finally:
        with suppress(OSError):
            folder.rmdir()
