"""Where data and rewards stay while a run needs them.

A folder is named by what it holds, so a repeated call has the same command line, and can resume. Calls that
run at the same time may share one. Each holds a shared lock on it, and the last to end removes it.
"""

import fcntl
import shutil
import subprocess
import sys
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

from filelock import FileLock

from padless.errors import UserError
from padless.paths import cache_folder, draft_folder

IN_USE = ".in_use"  # the suffix of a folder's lock file
# Its input ends when the caller does, even by a kill, as when a notebook's kernel is restarted.
JANITOR = """import sys
sys.stdin.read()
sys.path[:] = sys.argv[1:]
from padless.api.staging import remove_unused
remove_unused()"""

_LOCKS: ContextVar[ExitStack] = ContextVar("locks")


@contextmanager
def removing_afterwards() -> Iterator[None]:
    """What `keep` writes inside this is removed at its end, or when this process dies."""
    command = [sys.executable, "-c", JANITOR, *sys.path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True) as janitor:
        token = _LOCKS.set(locks := ExitStack())
        try:
            with locks:
                yield
        finally:
            _LOCKS.reset(token)
            remove_unused()
            janitor.kill()


def keep(kind: str, write: Callable[[Path], str]) -> Path:
    """`write` fills a folder and returns its digest. It appears whole, and only its owner can read it."""
    root = _root()
    try:
        root.mkdir(parents=True, exist_ok=True)
        _hold(draft := root / f".draft_{uuid.uuid4().hex}")
        with draft_folder(draft, mode=0o700):
            _hold(folder := root / f"{kind}_{write(draft)[:16]}")
            # If another call made it, replacing its files one by one mends it and spares its readers.
            try:
                draft.rename(folder)
            except OSError:
                for file in draft.iterdir():
                    file.replace(folder / file.name)
    except OSError as error:
        if not error.filename or not Path(error.filename).is_relative_to(root.parent):
            raise
        raise UserError(f"Cannot write in {root}: {error.strerror}. Set PADLESS_CACHE.") from error
    return folder


def remove_unused() -> None:
    """Also what a call left behind when its machine went down."""
    for lock in _root().glob(f"*{IN_USE}"):
        with suppress(OSError), _one_at_a_time(), lock.open("r+") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)  # raises while a call holds it
            shutil.rmtree(lock.with_suffix(""), ignore_errors=True)
            lock.unlink()


def _hold(folder: Path) -> None:
    if locks := _LOCKS.get(None):
        with _one_at_a_time():
            file = locks.enter_context(Path(f"{folder}{IN_USE}").open("a+"))  # noqa: SIM115
            fcntl.flock(file, fcntl.LOCK_SH)
        locks.callback(fcntl.flock, file, fcntl.LOCK_UN)  # a forked process would keep it locked


def _one_at_a_time() -> FileLock:
    """Or one call could lock a file that another is about to remove."""
    return FileLock(_root().with_name("python.lock"))


def _root() -> Path:
    return cache_folder("python").absolute()
