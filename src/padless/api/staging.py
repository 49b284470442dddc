"""Temporary folders that hand the datasets and code of `padless.train` to the run's process.

A folder is named after a digest of its contents, so a repeated call has the same command line and can resume.
Concurrent calls may share a folder. Each holds a shared lock on it, and the last one to end removes it.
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
# A script that removes the temporary folders once its stdin closes, which happens even if the process that
# called `padless.train` is killed.
JANITOR = """import sys
sys.stdin.read()
sys.path[:] = sys.argv[1:]
from padless.api.staging import remove_unused
remove_unused()"""

_LOCKS: ContextVar[ExitStack] = ContextVar("locks")


@contextmanager
def staging_scope() -> Iterator[None]:
    """Remove the temporary data and reward folders made in this `with` block when it ends.

    They are removed even if this process is killed.
    """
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


def stage(kind: str, write: Callable[[Path], str]) -> Path:
    """Create a folder with `write`, which fills it and returns a digest of the contents. Return its path.

    The folder appears atomically, and only its owner can read it.
    """
    root = _root()
    try:
        root.mkdir(parents=True, exist_ok=True)
        _lock_in_use(draft := root / f".draft_{uuid.uuid4().hex}")
        with draft_folder(draft, mode=0o700):
            _lock_in_use(folder := root / f"{kind}_{write(draft)[:16]}")
            try:
                draft.rename(folder)
            except OSError:
                # It exists already and may be in use, so replace its files one by one, in case of damage.
                for file in draft.iterdir():
                    file.replace(folder / file.name)
    except OSError as error:
        if not error.filename or not Path(error.filename).is_relative_to(root.parent):
            raise
        raise UserError(
            f"Cannot write in {root}: {error.strerror}. Set PADLESS_CACHE to a writable folder."
        ) from error
    return folder


def remove_unused() -> None:
    """Remove the temporary folders that no running `padless.train` call uses, even those left by a crash."""
    for lock in _root().glob(f"*{IN_USE}"):
        with suppress(OSError), _global_lock(), lock.open("r+") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)  # raises while a call holds it
            shutil.rmtree(lock.with_suffix(""), ignore_errors=True)
            lock.unlink()


def _lock_in_use(folder: Path) -> None:
    """Mark a temporary folder as in use, with a shared file lock, until this `padless.train` call ends."""
    if locks := _LOCKS.get(None):
        with _global_lock():
            file = locks.enter_context(Path(f"{folder}{IN_USE}").open("a+"))  # noqa: SIM115
            fcntl.flock(file, fcntl.LOCK_SH)
        locks.callback(fcntl.flock, file, fcntl.LOCK_UN)  # a forked process would keep it locked


def _global_lock() -> FileLock:
    """Return the file lock that processes hold while they remove a temporary folder or mark it as in use."""
    return FileLock(_root().with_name("python.lock"))


def _root() -> Path:
    return cache_folder("python").absolute()
