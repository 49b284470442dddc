"""Settings of the whole process, made once before the first job."""

import atexit
import ctypes
import errno
import gc
import os
import platform
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NoReturn

import torch.distributed as dist

from padless.errors import ON_ALL_RANKS, UserError
from padless.launch.caller import report_to_caller
from padless.parallel.device import require_unix
from padless.parallel.failures import _ATTEMPT
from padless.parallel.ranks import Ranks
from padless.terminal import printable

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h


def prepare_process() -> None:
    require_unix()
    # The libraries' million objects live as long as the process. Sweeping them only costs seconds.
    gc.freeze()
    atexit.register(gc.freeze)

    import transformers
    from huggingface_hub import constants

    # Nothing leaves the machine but the downloads that the user asked for.
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    constants.HF_HUB_DISABLE_TELEMETRY = os.environ["HF_HUB_DISABLE_TELEMETRY"] != "0"
    os.environ.setdefault("DISABLE_SAFETENSORS_CONVERSION", "1")  # or transformers asks the Hub to convert
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()

    if platform.libc_ver()[0] == "glibc" and "MALLOC_MMAP_THRESHOLD_" not in os.environ:
        # Keep freed tensors' pages. Handing them back makes every step fault them in again.
        # docs/benchmarks.md has the gain.
        for option in (M_TRIM_THRESHOLD, M_MMAP_THRESHOLD):
            ctypes.CDLL(None).mallopt(option, 2**31 - 1)


# MERGED: How a run ends when it does not finish: errors, and signals.

_CLAIMED, _SHOWN = f"padless/{_ATTEMPT}/error claimed", f"padless/{_ATTEMPT}/error shown"
SECONDS_TO_TIDY = 120


@contextmanager
def exit_on_error(ranks: Ranks | None) -> Iterator[None]:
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
def handle_stop_signals(ranks: Ranks) -> Iterator[None]:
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
            if not report_to_caller("mistake", text := printable(str(error))):
                print(f"Error: {text}", file=sys.stderr)
        elif not isinstance(error, KeyboardInterrupt):
            text = printable("".join(traceback.format_exception(error)))
            if not report_to_caller("traceback", text):
                print(text, file=sys.stderr)
        sys.stderr.flush()


def _exit_now(status: int) -> NoReturn:
    """Without Python's clean-up, which would wait for the peers."""
    with suppress(OSError):
        sys.__stdout__.flush()  # type: ignore[union-attr]
    os._exit(status)
