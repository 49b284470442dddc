"""A sweep's job in a process that a launcher plugin started, where nothing of the sweep's own exists."""

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, redirect_stderr, redirect_stdout
from dataclasses import replace
from functools import cache
from typing import Any, TextIO, cast

import torch
from omegaconf import DictConfig

from padless.config.typed import override_key
from padless.launch.ledger import State, SweepState
from padless.launch.plugins import Dispatch
from padless.launch.process import handle_stop_signals, prepare_process, show_error
from padless.launch.sweep import mark_failed
from padless.parallel.ranks import Ranks
from padless.run.invocation import Invocation

Work = Callable[[DictConfig, Invocation, Ranks], float | None]


def run_dispatched(
    dispatch: Dispatch, number: int, raw: DictConfig, launch: Invocation, work: Work
) -> float | None:
    """Raises only to be requeued: a plugin gives up on all its jobs at the first that raises."""
    ledger, figure, sys.argv = dispatch.ledger, None, dispatch.argv
    if ledger.has_started(number) and not raw.checkpoint.resume:  # it has been requeued
        raw.checkpoint.resume = "auto"
        kept = [each for each in launch.overrides if override_key(each) != "checkpoint.resume"]
        launch = replace(launch, overrides=[*kept, "checkpoint.resume=auto"])
    ledger.note(number, launch, "started")
    if (
        dispatch.is_local
    ):  # Ctrl-C reaches the sweep too, which asks. Between jobs it would break joblib's pool
        signal.signal(signal.SIGINT, lambda *_: None)
    state: State = "stopped"
    with (
        ledger.running(number) if dispatch.is_local else nullcontext(),
        redirect_stdout(cast(TextIO, _Labelled(sys.stdout, number))),
        redirect_stderr(cast(TextIO, _Labelled(sys.stderr, number))),
    ):
        try:
            _settle_in(ledger, tuple(dispatch.gpus), dispatch.threads)
            if not ledger.is_asked_to_stop:
                ranks = Ranks()
                with (
                    _saving_before_requeue(ranks),
                    handle_stop_signals(ranks),
                    _stopping_if_asked(ledger, ranks),
                ):
                    figure, state = work(raw, launch, ranks), "finished"
        except _Preempted as preempted:
            ledger.note(number, launch, state)
            preempted.requeue()
        except (SystemExit, KeyboardInterrupt):
            pass
        except Exception as error:
            state = "failed"
            show_error(error)
            mark_failed(launch, error)
        ledger.note(number, launch, state)
    return figure


@cache
def _settle_in(ledger: SweepState, gpus: tuple[str, ...], threads: int) -> object:
    """Once a process, which cannot change its GPU. The cache keeps the lock on its share of the machine."""
    lock = None
    if gpus:
        slot, lock = ledger.free_slot(len(gpus))
        os.environ["CUDA_VISIBLE_DEVICES"] = gpus[slot]
    elif threads:
        cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
        _, lock = ledger.free_slot(max(1, cores // threads))
        torch.set_num_threads(threads)
    prepare_process()
    return lock


@contextmanager
def _stopping_if_asked(ledger: SweepState, ranks: Ranks) -> Iterator[None]:
    done = threading.Event()

    def watch() -> None:
        while not done.wait(0.5):
            if ledger.is_asked_to_stop:
                ranks.signal = ranks.signal or signal.SIGTERM

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        done.set()


class _Preempted(BaseException):
    def requeue(self) -> None:
        """submitit's handler exits, or raises if the job has had all its time."""
        handler, number = self.args
        try:
            handler(number, None)
        except Exception as error:
            print(error, file=sys.stderr)


@contextmanager
def _saving_before_requeue(ranks: Ranks) -> Iterator[None]:
    """submitit's own handler would end the process at once, with nothing saved."""
    number = signal.Signals[f"SIG{os.environ.get('SUBMITIT_PREEMPT_SIGNAL', 'USR2')}"]
    if not callable(handler := signal.getsignal(number)):
        yield
        return
    preempted = threading.Event()

    def note(*_: Any) -> None:
        preempted.set()
        ranks.signal = number

    signal.signal(number, note)
    try:
        yield
    except SystemExit:
        if preempted.is_set():
            raise _Preempted(handler, number) from None
        raise


class _Labelled:
    """Whole lines with the job's number, and no progress bar: several jobs may share a terminal."""

    def __init__(self, file: TextIO, number: int) -> None:
        self._file, self._label, self._unfinished = file, f"#{number} ", ""

    def write(self, text: str) -> int:
        *lines, self._unfinished = (self._unfinished + text).split("\n")
        self._file.write("".join(f"{self._label}{line}\n" for line in lines))
        return len(text)

    def isatty(self) -> bool:
        return False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)
