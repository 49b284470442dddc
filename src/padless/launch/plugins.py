"""Sweeps under Hydra's launcher plugins (joblib, submitit), which run each job in another process.

`Dispatch` is set up in the sweep's own process and pickled. `run_dispatched` runs in the job's process.
"""

import copyreg
import dataclasses
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, redirect_stderr, redirect_stdout
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, TextIO, cast

import torch
from hydra.conf import HydraConf
from hydra.core.config_store import ConfigStore
from hydra.experimental.callback import Callback
from omegaconf import DictConfig

from padless.config.tree import override_key
from padless.errors import UserError
from padless.launch.process import handle_stop_signals, prepare_process, show_error
from padless.launch.sweep import JobStatus, SweepState, record_failure
from padless.parallel.device import visible_gpus
from padless.parallel.ranks import Ranks, Stopped
from padless.run.invocation import Invocation

JobFn = Callable[[DictConfig, Invocation, Ranks], float | None]

# Holds the function to call, with the config's `hydra` section, before a sweep's first job.
ON_SWEEP_START: ContextVar[Callable[[Any], None]] = ContextVar("on_sweep_start")


class SweepCallback(Callback):
    """A Hydra callback that runs the function in `ON_SWEEP_START` before a sweep's first job."""

    def on_multirun_start(self, config: Any, **_: Any) -> None:
        if start_sweep := ON_SWEEP_START.get(None):
            start_sweep(config.hydra)


# Registered here and not in `conf/`, so that it also applies to users' own YAML files.
ConfigStore.instance().store(
    name="config",
    node=HydraConf(callbacks={"padless": {"_target_": f"{__name__}.SweepCallback"}}),
    group="hydra",
    provider="hydra",
)

# Pickle `dataclasses.MISSING` by name: a recipe's config class is pickled by value, and a copy of MISSING
# would not be recognised. This runs on import because a requeued job pickles itself again.
copyreg.pickle(type(dataclasses.MISSING), lambda _: "MISSING")


@dataclass(frozen=True)
class Dispatch:
    """What a sweep's job needs when joblib or submitit runs it: where to report, and which GPUs to use."""

    state: SweepState
    gpus: tuple[str, ...] = ()  # as CUDA_VISIBLE_DEVICES names them; each job takes one
    threads_per_job: int = 0  # 0 if the plugin divides the cores itself

    @classmethod
    def from_config(cls, hydra_cfg: Any) -> "Dispatch | None":
        """Check the settings of `hydra/launcher`. Return None if the jobs will run in this process."""
        launcher = hydra_cfg.launcher
        kind = launcher._target_.rpartition(".")[2]
        if kind == "BasicLauncher":
            return None
        if "LOCAL_RANK" in os.environ:
            raise UserError(
                "hydra/launcher cannot go with ./launch.sh or torchrun: every rank would start all the jobs. "
                "Leave it out to run each job on all ranks, or start with `python` to give each job one GPU."
            )
        _check_one_process_per_job(launcher)
        is_local = kind in ("JoblibLauncher", "LocalLauncher")
        gpus = tuple(visible_gpus()) if is_local and launcher.get("gpus_per_node") != 0 else ()
        if kind == "JoblibLauncher" and _count_joblib_workers(launcher.n_jobs, len(gpus)) == 1:
            return None
        threads = 0
        if kind == "LocalLauncher" and not gpus:  # submitit starts every job at once, each on all cores
            default_threads = torch.get_num_threads() if "OMP_NUM_THREADS" in os.environ else 1
            threads = launcher.cpus_per_task or default_threads
        folder = Path(hydra_cfg.sweep.dir).resolve() / f".jobs_{os.urandom(4).hex()}"
        return cls(SweepState(folder, is_local), gpus, threads)

    def prepare(self, script: Path) -> None:
        """Before the first job: extend PYTHONPATH, create the status folder and handle stop signals."""
        # The jobs' processes must be able to import the modules that lie beside the recipe's file.
        paths = [*os.environ.get("PYTHONPATH", "").split(os.pathsep), str(script.parent)]
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
        self.state.folder.mkdir(parents=True)
        if self.state.is_local:
            for number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(number, self._stop_jobs)

    def _stop_jobs(self, number: int, _: Any) -> None:
        """Ask the jobs to save and stop. Raising here would make joblib kill them before they have saved."""
        if self.state.stop_requested and number == signal.SIGINT:
            raise KeyboardInterrupt  # the second Ctrl-C does not wait
        self.state.request_stop()


def _check_one_process_per_job(launcher: Any) -> None:
    for key in ("nodes", "tasks_per_node", "gpus_per_node", "gpus_per_task"):
        if (launcher.get(key) or 1) > 1:
            raise UserError(
                f"hydra.launcher.{key} must be 1: a launcher plugin's job is one process on one GPU. "
                "For jobs on several GPUs, give -m to ./launch.sh, without hydra/launcher."
            )


def _count_joblib_workers(n_jobs: int, num_gpus: int) -> int:
    """Return how many jobs joblib runs at once. Refuse more than one job for each GPU."""
    from joblib import effective_n_jobs

    workers = int(effective_n_jobs(n_jobs))
    if 0 < num_gpus < workers:
        raise UserError(
            f"joblib would run {workers} jobs at once, but each job needs a GPU to itself. "
            f"Set hydra.launcher.n_jobs={num_gpus}, the number of GPUs."
        )
    return workers


def run_dispatched(
    dispatch: Dispatch, job_number: int, raw: DictConfig, invocation: Invocation, run: JobFn
) -> float | None:
    """Run one job in a process that a launcher plugin started, and record how it ended.

    An error is printed and not raised, because a plugin abandons all its jobs when one of them raises.
    """
    state = dispatch.state
    if state.has_started(job_number) and not raw.checkpoint.resume:  # the job has been requeued
        raw.checkpoint.resume = "auto"
        others = [text for text in invocation.overrides if override_key(text) != "checkpoint.resume"]
        invocation = replace(invocation, overrides=[*others, "checkpoint.resume=auto"])
    state.record(job_number, invocation, "started")
    if state.is_local:
        # Ignore Ctrl-C here, as it would break joblib's pool between two jobs. The parent process gets it
        # too, and asks the jobs to stop.
        signal.signal(signal.SIGINT, lambda *_: None)

    metric = None
    status: JobStatus = "stopped"
    with (
        state.job_lock(job_number) if state.is_local else nullcontext(),
        redirect_stdout(cast(TextIO, _PrefixedOutput(sys.stdout, job_number))),
        redirect_stderr(cast(TextIO, _PrefixedOutput(sys.stderr, job_number))),
    ):
        try:
            _claim_hardware(dispatch)
            if not state.stop_requested:
                ranks = Ranks()
                with _defer_preemption(ranks), handle_stop_signals(ranks), _watch_for_stop(state, ranks):
                    metric, status = run(raw, invocation, ranks), "finished"
        except _Preempted as preempted:
            state.record(job_number, invocation, status)
            preempted.requeue()
        except (Stopped, SystemExit, KeyboardInterrupt):
            pass
        except Exception as error:
            status = "failed"
            show_error(error)
            record_failure(invocation, error)
        state.record(job_number, invocation, status)
    return metric


@cache
def _claim_hardware(dispatch: Dispatch) -> object:
    """Reserve a GPU or a share of the CPU cores for this process, and return the lock that holds it.

    The result is cached, so this runs once per process, since a process cannot change its GPU. The cache also
    keeps the lock from being garbage collected.
    """
    lock = None
    if dispatch.gpus:
        slot, lock = dispatch.state.acquire_slot(len(dispatch.gpus))
        os.environ["CUDA_VISIBLE_DEVICES"] = dispatch.gpus[slot]
    elif dispatch.threads_per_job:
        cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
        _, lock = dispatch.state.acquire_slot(max(1, cores // dispatch.threads_per_job))
        torch.set_num_threads(dispatch.threads_per_job)
    prepare_process()
    return lock


@contextmanager
def _watch_for_stop(state: SweepState, ranks: Ranks) -> Iterator[None]:
    """Poll in a thread for the sweep's stop file, and make the run save and stop if it appears."""
    done = threading.Event()

    def watch() -> None:
        while not done.wait(0.5):
            if state.stop_requested:
                ranks.signal = ranks.signal or signal.SIGTERM

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        done.set()


class _Preempted(BaseException):
    """Raised when a job has saved and stopped after submitit's signal. Its args are (handler, signal)."""

    def requeue(self) -> None:
        """Call submitit's handler, which requeues the job and exits, or raises if no time is left."""
        handler, number = self.args
        try:
            handler(number, None)
        except Exception as error:
            print(error, file=sys.stderr)


@contextmanager
def _defer_preemption(ranks: Ranks) -> Iterator[None]:
    """Let the job save before submitit requeues it. submitit's own handler would end the process at once."""
    number = signal.Signals[f"SIG{os.environ.get('SUBMITIT_PREEMPT_SIGNAL', 'USR2')}"]
    submitit_handler = signal.getsignal(number)
    if not callable(submitit_handler):
        yield
        return
    preempted = threading.Event()

    def request_stop(*_: Any) -> None:
        preempted.set()
        ranks.signal = number

    signal.signal(number, request_stop)
    try:
        yield
    except (Stopped, SystemExit):
        if preempted.is_set():
            raise _Preempted(submitit_handler, number) from None
        raise


class _PrefixedOutput:
    """A text stream that starts each line with the job's number, since several jobs share one terminal."""

    def __init__(self, file: TextIO, job_number: int) -> None:
        self._file, self._prefix, self._partial_line = file, f"#{job_number} ", ""

    def write(self, text: str) -> int:
        *lines, self._partial_line = (self._partial_line + text).split("\n")
        self._file.write("".join(f"{self._prefix}{line}\n" for line in lines))
        return len(text)

    def isatty(self) -> bool:
        return False  # so that no progress bar is drawn

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)
