"""How a run ends when it does not finish: errors, and signals."""

import errno
import itertools
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from padless.config import RunConfig
from padless.errors import ON_ALL_RANKS, UserError
from padless.parallel.caller import tell_caller
from padless.parallel.ranks import Ranks
from padless.terminal import printable

_ATTEMPT = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")  # the launcher's store outlives a restart
_CLAIMED, _SHOWN = f"padless/{_ATTEMPT}/error claimed", f"padless/{_ATTEMPT}/error shown"
_FAILURES = itertools.count()
SECONDS_TO_MEET = 5
SECONDS_TO_TIDY = 120


@contextmanager
def ending_all_ranks(ranks: Ranks | None) -> Iterator[None]:
    """The first rank to fail shows its error. A user's mistake is shown without a traceback."""
    try:
        yield
    except (Exception, KeyboardInterrupt) as error:
        status = 128 + signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1
        if ranks is None or ranks.size == 1:
            show_error(error)
            sys.exit(status)
        store, first = dist.distributed_c10d._get_default_store(), True
        if vars(error).get(ON_ALL_RANKS) and not ranks.is_main:
            time.sleep(SECONDS_TO_TIDY)  # the main rank has files to close. Its message ends this process
        with suppress(dist.DistError):
            first = store.add(_CLAIMED, 1) == 1
        if first:
            show_error(error)
            with suppress(dist.DistError):
                store.set(_SHOWN, "")
        else:
            time.sleep(5)  # `watch_peers` ends this process as soon as the error is out
        _exit_now(status)


def failed_on_all_ranks(ranks: Ranks, error: Exception) -> bool:
    """If so, they are in step again and can use collectives. The answer for an error never changes."""
    if ranks.size > 1 and ON_ALL_RANKS not in vars(error):
        store, key = (
            dist.distributed_c10d._get_default_store(),
            f"padless/{_ATTEMPT}/failure {next(_FAILURES)}",
        )
        deadline, failed = time.monotonic() + SECONDS_TO_MEET, 0
        with suppress(dist.DistError):
            failed = store.add(key, 1)
            while failed < ranks.size and time.monotonic() < deadline:
                time.sleep(0.02)
                failed = store.add(key, 0)
        vars(error)[ON_ALL_RANKS] = failed == ranks.size
    return vars(error).get(ON_ALL_RANKS, True)


def watch_peers(ranks: Ranks) -> None:
    """A rank that waits in a collective cannot see that a peer has failed, so a thread looks for it."""

    def watch(store: dist.Store) -> None:
        with suppress(dist.DistError):  # the store is gone if the launcher was killed
            while not ranks.left and not store.check([_SHOWN]):
                time.sleep(0.25)
        if not ranks.left:
            _exit_now(1)

    if ranks.size > 1:
        threading.Thread(target=watch, args=[dist.distributed_c10d._get_default_store()], daemon=True).start()


@contextmanager
def explaining_memory(cfg: RunConfig) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        frames = traceback.extract_tb(error.__traceback__)
        if any(frame.name == "generate" for frame in frames):
            advice = "while generating. Lower rollout.cache_gib or rollout.max_new_tokens"
        else:
            key = "microbatch.size" if cfg.microbatch.size else "microbatch.max_tokens"
            advice = f"in training. Lower {key} or data.max_length, or set train.gradient_checkpointing=true"
        explained = UserError(f"Out of memory {advice}.")
        vars(explained).update(vars(error))  # what `failed_on_all_ranks` found
        raise explained from error


@contextmanager
def noting_signals(ranks: Ranks) -> Iterator[None]:
    """Ctrl-C, SIGTERM and SIGHUP only set a flag, which the loops read where it is safe to stop."""

    def note(number: int, _: Any) -> None:
        if ranks.signal == number == signal.SIGINT:
            raise KeyboardInterrupt  # the second Ctrl-C does not wait
        ranks.signal = number

    hangup = [signal.SIGHUP] if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN else []  # as under nohup
    before = {number: signal.signal(number, note) for number in (signal.SIGINT, signal.SIGTERM, *hangup)}
    try:
        yield
    finally:
        if not ranks.signal:  # a scheduler may repeat its signal while the process is on its way out
            for number, handler in before.items():
                signal.signal(number, handler)


def show_error(error: BaseException) -> None:
    disk = isinstance(error, OSError) and error.errno in (
        errno.ENOSPC,
        errno.EDQUOT,
        errno.EFBIG,
        errno.EACCES,
    )
    with suppress(OSError):  # the terminal may be gone
        if (isinstance(error, UserError) or disk) and os.environ.get("HYDRA_FULL_ERROR") != "1":
            if not tell_caller("mistake", text := printable(str(error))):
                print(f"Error: {text}", file=sys.stderr)
        elif not isinstance(error, KeyboardInterrupt):
            text = printable("".join(traceback.format_exception(error)))
            if not tell_caller("traceback", text):
                print(text, file=sys.stderr)
        sys.stderr.flush()


def _exit_now(status: int) -> NoReturn:
    """Without Python's clean-up, which would wait for the peers."""
    with suppress(OSError):
        sys.__stdout__.flush()  # type: ignore[union-attr]
    os._exit(status)
