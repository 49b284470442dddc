"""The process that a command runs in: its global settings, its signal handlers, and its exit on an error."""

import atexit
import ctypes
import gc
import os
import platform
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NoReturn

import torch.distributed as dist

from padless.errors import UserError
from padless.launch.error_reporting import show_error
from padless.model.patches import disable_hub_telemetry
from padless.parallel.device import require_unix, wants_gpu
from padless.parallel.failures import default_store, find_failure, store_key
from padless.parallel.ranks import Ranks, Stopped

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h
SECONDS_FOR_MAIN_RANK = 120  # to close its files after an error that all ranks raised
ERROR_CLAIMED, ERROR_SHOWN = store_key("error claimed"), store_key("error shown")


def prepare_process() -> None:
    """Tune the garbage collector, malloc and the Hugging Face libraries, before a command's first job."""
    require_unix()
    # Keep the garbage collector off the million objects of the imported libraries, or it takes seconds.
    gc.freeze()
    atexit.register(gc.freeze)

    configure_hugging_face()

    with suppress(UserError):  # the run itself reports a GPU that torch cannot use
        if not wants_gpu():
            _keep_freed_pages()


def _keep_freed_pages() -> None:
    """Make malloc keep the pages of freed CPU tensors, or every step would fault them in again."""
    if platform.libc_ver()[0] == "glibc" and "MALLOC_MMAP_THRESHOLD_" not in os.environ:
        for option in (M_TRIM_THRESHOLD, M_MMAP_THRESHOLD):
            ctypes.CDLL(None).mallopt(option, 2**31 - 1)


def configure_hugging_face() -> None:
    """Silence transformers, and turn off every request to the Hub except the downloads that a run needs."""
    import transformers

    disable_hub_telemetry()
    os.environ.setdefault("DISABLE_SAFETENSORS_CONVERSION", "1")  # or transformers asks the Hub to convert
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()


@contextmanager
def handle_stop_signals(ranks: Ranks) -> Iterator[None]:
    """Make Ctrl-C, SIGTERM and SIGHUP only set `ranks.signal`, so that the run can save before it stops."""

    def request_stop(number: int, _: Any) -> None:
        if ranks.signal == number == signal.SIGINT:
            raise KeyboardInterrupt  # the second Ctrl-C does not wait
        ranks.signal = number

    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup ignores it
        numbers.append(signal.SIGHUP)
    previous_handlers = {number: signal.signal(number, request_stop) for number in numbers}
    try:
        yield
    finally:
        if not ranks.signal:  # a scheduler may repeat its signal while the process is exiting
            for number, handler in previous_handlers.items():
                signal.signal(number, handler)


@contextmanager
def exit_on_error(ranks: Ranks | None) -> Iterator[None]:
    """Exit with a non-zero status if the block fails or is stopped. Only one rank prints the error."""
    try:
        yield
    except Stopped:
        sys.exit(128 + (ranks.signal if ranks and ranks.signal else signal.SIGTERM))
    except (Exception, KeyboardInterrupt) as error:
        status = 128 + signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1
        if ranks is None or ranks.size == 1:
            show_error(error)
            sys.exit(status)
        # Sleep while another rank prints the error. The `watch_peers` thread then ends this process.
        if find_failure(ranks, error) and not ranks.is_main:
            time.sleep(SECONDS_FOR_MAIN_RANK)
        store, is_first = default_store(), True
        with suppress(dist.DistError):
            is_first = store.add(ERROR_CLAIMED, 1) == 1
        if is_first:
            show_error(error)
            with suppress(dist.DistError):
                store.set(ERROR_SHOWN, "")
        else:
            time.sleep(5)
        _exit_now(status)


def watch_peers(ranks: Ranks) -> None:
    """Start a thread that ends this process when another rank fails, even if it waits in a collective."""

    def watch(store: dist.Store) -> None:
        with suppress(dist.DistError):  # the store is gone if the launcher was killed
            while not ranks.left and not store.check([ERROR_SHOWN]):
                time.sleep(0.25)
        if not ranks.left:
            _exit_now(1)

    if ranks.size > 1:
        threading.Thread(target=watch, args=[default_store()], daemon=True).start()


def _exit_now(status: int) -> NoReturn:
    """Exit without Python's clean-up, which would wait for the other ranks."""
    with suppress(OSError):
        sys.__stdout__.flush()  # type: ignore[union-attr]
    os._exit(status)
