"""Hydra's launcher plugins, as the sweep's own process sees them. They pickle each job for another one."""

import copyreg
import dataclasses
import os
import signal
import sys
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from hydra.conf import HydraConf
from hydra.core.config_store import ConfigStore
from hydra.experimental.callback import Callback

from padless.errors import UserError
from padless.launch.ledger import SweepState
from padless.parallel.device import wants_gpu

# Called with the `hydra` section of a sweep's config, before its first job.
ON_SWEEP: ContextVar[Callable[[Any], None]] = ContextVar("on_sweep")


class SweepCallback(Callback):
    def on_multirun_start(self, config: Any, **_: Any) -> None:
        if begin := ON_SWEEP.get(None):
            begin(config.hydra)


# A recipe's schema is pickled by value, and dataclasses know this marker by its identity. A job's own
# process needs this too, since a job that is requeued pickles itself again.
copyreg.pickle(type(dataclasses.MISSING), lambda _: "MISSING")

# Here and not in `conf/`, so that it holds under users' own YAML too.
ConfigStore.instance().store(
    "config",
    HydraConf(callbacks={"padless": {"_target_": f"{__name__}.SweepCallback"}}),
    "hydra",
    None,
    "hydra",
)


@dataclass(frozen=True)
class Dispatch:
    """What a job needs to know in another process."""

    ledger: SweepState
    argv: list[str]
    is_local: bool  # the jobs share this machine
    gpus: list[str] = field(default_factory=list)  # as CUDA_VISIBLE_DEVICES names them; a job takes one
    threads: int = 0  # cores that a job takes, unless the plugin shares them out

    @classmethod
    def of(cls, hydra: Any) -> "Dispatch | None":
        """None if the jobs run in this process."""
        launcher, kind = hydra.launcher, hydra.launcher._target_.rpartition(".")[2]
        if kind == "BasicLauncher":
            return None
        if "LOCAL_RANK" in os.environ:
            raise UserError(
                "hydra/launcher cannot go with ./launch.sh or torchrun: every rank would start all the jobs. "
                "Leave it out to run each job on all ranks, or start with `python` to give each job one GPU."
            )
        _require_one_process(launcher)
        is_local = kind in ("JoblibLauncher", "LocalLauncher")
        gpus = _gpus() if is_local and launcher.get("gpus_per_node") != 0 else []
        threads = 0
        if kind == "LocalLauncher" and not gpus:  # which starts every job at once, each on all cores
            threads = launcher.cpus_per_task or (
                torch.get_num_threads() if "OMP_NUM_THREADS" in os.environ else 1
            )
        if kind == "JoblibLauncher" and _joblib_workers(launcher.n_jobs, len(gpus)) == 1:
            return None
        ledger = SweepState(Path(hydra.sweep.dir).resolve() / f".jobs_{os.urandom(4).hex()}")
        return cls(ledger, list(sys.argv), is_local, gpus, threads)

    def prepare(self, script: Path) -> None:
        # What the recipe imports from beside it is pickled by name.
        paths = [*os.environ.get("PYTHONPATH", "").split(os.pathsep), str(script.parent)]
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
        self.ledger.folder.mkdir(parents=True)
        if self.is_local:
            for number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(number, self._stop_jobs)

    def _stop_jobs(self, number: int, _: Any) -> None:
        """An exception here would have joblib kill the jobs, before they have saved."""
        if self.ledger.is_asked_to_stop and number == signal.SIGINT:
            raise KeyboardInterrupt  # the second Ctrl-C does not wait
        self.ledger.ask_to_stop()


def _require_one_process(launcher: Any) -> None:
    for key in ("nodes", "tasks_per_node", "gpus_per_node", "gpus_per_task"):
        if (launcher.get(key) or 1) > 1:
            raise UserError(
                f"hydra.launcher.{key} must be 1: a launcher plugin's job is one process on one GPU. "
                "For jobs on several, give -m to ./launch.sh, without hydra/launcher."
            )


def _gpus() -> list[str]:
    count = torch.cuda.device_count() if wants_gpu() else 0
    named = os.environ.get("CUDA_VISIBLE_DEVICES")
    return (named.split(",") if named else list(map(str, range(count))))[:count]


def _joblib_workers(n_jobs: int, gpus: int) -> int:
    from joblib import effective_n_jobs

    if 0 < gpus < (workers := effective_n_jobs(n_jobs)):
        raise UserError(
            f"joblib would run {workers} jobs at once, and each plans for a whole GPU's memory. "
            f"Set hydra.launcher.n_jobs={gpus}, the number of GPUs."
        )
    return int(effective_n_jobs(n_jobs))
