"""Tracks which episode started each process, so that an agent's processes can be ended with its episode.

All agents of a rank run in one process, so the process tree does not say whose a child is, and a daemon
leaves that tree anyway. Instead, each child gets its episode's random *tag* as its soft `RLIMIT_LOCKS`. Linux
has ignored that limit since 2.4.25, but every descendant inherits it, even through a new session, a double
fork or an emptied environment. Where the limit cannot be set, the process tree is all there is to go by.
"""

import _posixsubprocess
import logging
import os
import resource
import secrets
import subprocess
import threading
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import suppress
from contextvars import ContextVar
from functools import partial, wraps
from typing import Any

import psutil

TERMINATE_SECONDS = 1  # between SIGTERM and SIGKILL
RLIMIT_LOCKS = getattr(psutil, "RLIMIT_LOCKS", None)  # Linux only
# multiprocessing starts each of these helpers once, in whichever episode needs it first, for all to use.
SHARED_HELPERS = ("multiprocessing.resource_tracker import", "multiprocessing.forkserver import")

_SPAWN_LOCK = threading.RLock()  # the limit belongs to the whole process, so children start one at a time


class TaggedProcesses:
    """Child processes that have one tag, with all their descendants."""

    def __init__(self) -> None:
        self._tag = 2**62 + secrets.randbits(61)
        self._has_tagged = False
        self._untagged: list[psutil.Process] = []

    def spawn(self, start: Callable[[], Any]) -> Any:
        """Call `start`, which starts a child process, and add that child. Hold `_SPAWN_LOCK` meanwhile."""
        parent, limits = os.getpid(), None
        try:
            if RLIMIT_LOCKS is not None:
                with suppress(ValueError, OSError):
                    current = resource.getrlimit(RLIMIT_LOCKS)
                    resource.setrlimit(RLIMIT_LOCKS, (self._tag, current[1]))
                    limits, self._has_tagged = current, True
            result = start()
        finally:
            if limits and RLIMIT_LOCKS is not None and os.getpid() == parent:  # a forked child keeps the tag
                resource.setrlimit(RLIMIT_LOCKS, limits)
        if not limits and os.getpid() == parent:
            with suppress(psutil.Error):
                self._untagged.append(psutil.Process(result[0] if isinstance(result, tuple) else result))
        return result

    def end(self) -> None:
        """Send the processes SIGTERM, then SIGKILL, and wait until they are gone."""
        if not (found := self._find()):
            return
        _signal(found, psutil.Process.terminate)
        _, survivors = psutil.wait_procs(found, TERMINATE_SECONDS)
        killed: set[psutil.Process] = set()
        while found := (self._find() | set(survivors)) - killed:  # one may have forked meanwhile
            _signal(found, psutil.Process.kill)
            killed |= found
        psutil.wait_procs(killed, TERMINATE_SECONDS)

    def _find(self) -> set[psutil.Process]:
        found = set()
        for child in self._untagged:
            with suppress(psutil.Error):
                found |= {child, *child.children(recursive=True)}
        if self._has_tagged and RLIMIT_LOCKS is not None:
            for pid in psutil.pids():
                with suppress(OSError, psutil.Error):  # it has ended, or is another user's
                    if resource.prlimit(pid, RLIMIT_LOCKS)[0] == self._tag and pid != os.getpid():
                        found.add(psutil.Process(pid))
        return found


def _signal(processes: set[psutil.Process], send: Callable[[psutil.Process], None]) -> None:
    for process in processes:
        with suppress(psutil.Error):
            send(process)


class EpisodeProcesses:
    """The processes that one episode's agent has started."""

    def __init__(self) -> None:
        self._started: TaggedProcesses | None = None
        self._is_closed = False

    def spawn(self, start: Callable[[], Any]) -> Any:
        if self._is_closed:
            raise RuntimeError(
                "A thread or task cannot start a process after the episode that started it has ended. "
                "Start what several episodes share when the agent's file is imported."
            )
        self._started = self._started or TaggedProcesses()
        return self._started.spawn(start)

    def take(self, close: bool) -> TaggedProcesses | None:
        """Return the processes started since the last call, if any. With `close`, no more may start."""
        with _SPAWN_LOCK:
            started, self._started = self._started, None
            self._is_closed |= close
        return started


# The episode whose code is running, or None for code that all episodes share. asyncio tasks inherit it.
OWNER: ContextVar[EpisodeProcesses | None] = ContextVar("owner", default=None)


def track_processes() -> None:
    """Patch Python's ways to start a process or a thread, so that each child belongs to the current episode.

    Call this before importing the agent's file.
    """
    fork_exec = _tracked(_posixsubprocess.fork_exec)
    vars(_posixsubprocess)["fork_exec"] = vars(subprocess)["_fork_exec"] = fork_exec
    for name in ("fork", "forkpty", "posix_spawn", "posix_spawnp"):
        setattr(os, name, _tracked(getattr(os, name)))
    vars(os)["system"] = _system
    # asyncio warns about each of its children that `TaggedProcesses.end` has reaped first.
    logging.getLogger("asyncio").addFilter(lambda record: "report returncode 255" not in str(record.msg))

    start_thread, submit_to_threads = threading.Thread.start, ThreadPoolExecutor.submit
    create_pool, submit_to_pool = ProcessPoolExecutor.__init__, ProcessPoolExecutor.submit

    def start(thread: Any) -> None:
        if owner := OWNER.get():
            thread.run = partial(_call_as, owner, thread.run)
        start_thread(thread)

    def submit_work(pool: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Run the work as the submitter's, since one pool's threads may serve many episodes."""
        return submit_to_threads(pool, _call_as, OWNER.get(), function, *args, **kwargs)

    def create(pool: Any, *args: Any, **kwargs: Any) -> None:
        pool.padless_owner = OWNER.get()
        create_pool(pool, *args, **kwargs)

    def submit_job(pool: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Give the pool's processes to its creator, although the first job is what starts them."""
        return _call_as(pool.padless_owner, submit_to_pool, pool, *args, **kwargs)

    for cls, name, method in (
        (threading.Thread, "start", start),
        (ThreadPoolExecutor, "submit", submit_work),
        (ProcessPoolExecutor, "__init__", create),
        (ProcessPoolExecutor, "submit", submit_job),
    ):
        setattr(cls, name, method)


def _tracked(start: Callable[..., Any]) -> Callable[..., Any]:
    worker = os.getpid()

    @wraps(start)
    def tracked(*args: Any, **kwargs: Any) -> Any:
        call = partial(start, *args, **kwargs)
        if os.getpid() != worker:  # in a forked child, which passes on the tag that it has
            return call()
        owner = None if any(helper in str(args[:1]) for helper in SHARED_HELPERS) else OWNER.get()
        with _SPAWN_LOCK:
            return owner.spawn(call) if owner else call()

    return tracked


def _system(command: Any) -> int:
    """Do what `os.system` does, which starts its shell in C, where it cannot be tracked."""
    code = subprocess.call(os.fsdecode(command), shell=True, close_fds=False)
    return code << 8 if code >= 0 else -code  # as a wait status


def _call_as(owner: EpisodeProcesses | None, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    token = OWNER.set(owner)
    try:
        return function(*args, **kwargs)
    finally:
        OWNER.reset(token)
