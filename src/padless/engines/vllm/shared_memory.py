"""A private folder in shared memory that does not outlive the run, and the test of whether files fit there.

Files in shared memory take RAM and count towards the cgroup's memory limit until they are removed.
"""

import fcntl
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from padless.model.memory_estimate import GIB

SHARED_MEMORY = Path("/dev/shm")
PREFIX = "padless_weights_"
RESERVED_BYTES = GIB // 2  # for NCCL and vLLM, which keep their buffers in shared memory
CGROUPS, OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
# By controller (none in cgroup v2): the files with the limit and the usage, and memory.stat's key prefix.
CGROUP_FILES = {
    "": ("memory.max", "memory.current", ""),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}
# `read` returns when the run's end of the pipe closes, which happens however the run ends.
REMOVE_AT_EXIT = 'trap "" HUP INT TERM; read _; rm -rf -- "$0"'


class SharedMemoryFolder:
    """A new folder in shared memory, with a random name, that no other user can read or write.

    If this process is killed, a helper process removes the folder. If the helper is killed too, the folder's
    lock is released, and `remove_abandoned_folders` in a later run removes it.
    """

    def __init__(self) -> None:
        self.path = Path(tempfile.mkdtemp(prefix=PREFIX, dir=SHARED_MEMORY))
        with ExitStack() as undo:
            undo.callback(shutil.rmtree, self.path, ignore_errors=True)
            self._descriptor = undo.enter_context(_locked(self.path, wait=True))
            helper = subprocess.Popen(
                ["/bin/sh", "-c", REMOVE_AT_EXIT, self.path],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,  # torchrun kills a rank's whole process group
            )
            undo.enter_context(helper)
            undo.callback(helper.kill)  # it would wait for forked processes that share the pipe
            self.close = undo.pop_all().close

    def exists(self) -> bool:
        """Return whether the folder is still there. systemd empties shared memory when a user logs out."""
        with suppress(OSError):
            return os.path.samestat(os.fstat(self._descriptor), self.path.lstat())
        return False


def remove_abandoned_folders() -> None:
    """Remove the folders that this user's killed runs have left in shared memory."""
    for folder in SHARED_MEMORY.glob(f"{PREFIX}*"):
        with suppress(OSError):
            # An empty folder may be so new that its run has not locked it yet.
            if folder.lstat().st_uid == os.getuid() and any(folder.iterdir()):
                with _locked(folder, wait=False):
                    shutil.rmtree(folder)


def why_no_room(num_bytes: int) -> str:
    """Return why `num_bytes` more should not be written to shared memory, or "" if they fit.

    They may take half of the available RAM, since the kernel kills a process when the RAM runs out.
    """
    if not os.access(SHARED_MEMORY, os.W_OK):
        return f"there is no writable {SHARED_MEMORY}"
    for place, free, needed in (
        (SHARED_MEMORY, shutil.disk_usage(SHARED_MEMORY).free, num_bytes + RESERVED_BYTES),
        ("RAM", available_memory(), 2 * num_bytes),
    ):
        if free < needed:
            return f"{place} has {free / GIB:,.2f} GiB free and would need {needed / GIB:,.2f}"
    return ""


def available_memory() -> int:
    """Return the bytes of RAM that this process can still take, within its container's or job's limit."""
    available = [psutil.virtual_memory().available]
    for folder, (limit_file, usage_file, prefix) in _memory_cgroups():
        with suppress(OSError, ValueError, KeyError):  # a cgroup without a limit has "max", or no such file
            limit, usage = (int((folder / name).read_text()) for name in (limit_file, usage_file))
            counts = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
            page_cache = sum(int(counts[f"{prefix}{state}_file"]) for state in ("active", "inactive"))
            available.append(max(0, limit - usage + page_cache))  # the kernel drops that cache as needed
    return min(available)


def _memory_cgroups() -> Iterator[tuple[Path, tuple[str, str, str]]]:
    """Yield the folders of this process's memory cgroup and its ancestors, each with its `CGROUP_FILES`."""
    with suppress(OSError):
        for line in OWN_CGROUPS.read_text().splitlines():
            _, controller, name = line.split(":", 2)
            if controller in CGROUP_FILES:
                own = Path(name.lstrip("/"))
                for cgroup in (own, *own.parents):
                    yield CGROUPS / controller / cgroup, CGROUP_FILES[controller]


@contextmanager
def _locked(folder: Path, wait: bool) -> Iterator[int]:
    """Hold an exclusive lock on a folder, and yield its descriptor. Without `wait`, raise if it is taken."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        yield descriptor
    finally:
        os.close(descriptor)
