"""A watchdog script that runs a command, and kills it and its descendants when the parent process dies.

The subprocess for rewards and environments and the vLLM server both run under it. The parent holds the write
end of a pipe, the *lifeline*, which the system closes however the parent ends. The command then has a grace
period to exit. A write to the lifeline kills the command at once. The script imports only a few standard
modules, so that it starts quickly.
"""

import ctypes
import os
import signal
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import suppress

PR_SET_CHILD_SUBREAPER = 36


def build_watchdog_command(
    command: Sequence[str], lifeline: int, grace: float, pass_fds: Sequence[int] = (), is_server: bool = False
) -> list[str]:
    """Return a command line that runs `command` under this script, so that it dies with the caller.

    `lifeline` is the read end of a pipe whose write end the caller holds. Once that closes, the command has
    `grace` seconds to exit. Start the command line in a new session, with `lifeline` and `pass_fds` open. The
    command inherits `pass_fds`, and the script exits with its status. With `is_server`, the command's process
    group gets SIGTERM when the grace period starts, and its stderr is merged into stdout.
    """
    options = [str(lifeline), str(grace), ",".join(map(str, pass_fds)), "server" if is_server else "worker"]
    return [sys.executable, "-IS", __file__, *options, *command]


def run_command(command: list[str], lifeline: int, grace: float, pass_fds: list[int], is_server: bool) -> int:
    """Run `command`, kill any descendants that it leaves behind, and return its exit status.

    The command is killed when the parent writes to the pipe `lifeline`, or `grace` seconds after that closes.
    """
    if sys.platform == "linux":  # orphaned descendants become children of this process
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    # The command must not inherit the pipe from the parent. If that pipe is stdin, the command gets
    # /dev/null.
    os.set_inheritable(lifeline, False)
    redirects: list[tuple[int | str, ...]] = []
    if lifeline == 0:
        redirects.append((os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0))
    if is_server:
        output, write_end = os.pipe()
        redirects += [(os.POSIX_SPAWN_DUP2, write_end, stream) for stream in (1, 2)]
        pass_fds = [*pass_fds, write_end]
        relay = threading.Thread(target=_relay, args=[output], daemon=True)
        relay.start()
    ignored_by_python = signal.SIGPIPE, signal.SIGXFSZ
    child = os.posix_spawnp(
        command[0], command, os.environ, file_actions=redirects, setpgroup=0, setsigdef=ignored_by_python
    )
    for descriptor in pass_fds:
        os.close(descriptor)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):  # only now, or the command would inherit it
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=_watch_lifeline, args=[lifeline, child, grace, is_server], daemon=True).start()

    pid, wait_status = os.wait()
    while pid != child:
        pid, wait_status = os.wait()
    status = os.waitstatus_to_exitcode(wait_status)
    if is_server:
        # Give the server's children time to free their shared memory. `relay` ends when the last of them
        # exits.
        _signal_group(child, signal.SIGTERM)
        relay.join(grace)
        with suppress(OSError):
            os.write(1, f"The server ended with status {status}.\n".encode())
    _signal_group(child, signal.SIGKILL)
    _kill_orphans()
    return status if status >= 0 else 128 - status


def _watch_lifeline(lifeline: int, child: int, grace: float, is_server: bool) -> None:
    if not os.read(lifeline, 1):  # closed without a write
        if is_server:
            _signal_group(child, signal.SIGTERM)
        time.sleep(grace)
    with suppress(ProcessLookupError):
        os.kill(child, signal.SIGKILL)
    _signal_group(child, signal.SIGKILL)


def _relay(output: int) -> None:
    """Copy the vLLM server's output to stdout, ignoring write errors so a full disk cannot crash vLLM."""
    while text := os.read(output, 2**16):
        with suppress(OSError):
            os.write(1, text)


def _signal_group(leader: int, number: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, number)


def _kill_orphans() -> None:
    """Kill the command's descendants that moved to another process group. This works only on Linux."""
    with suppress(OSError):
        while True:
            with open(f"/proc/self/task/{os.getpid()}/children") as file:  # noqa: PTH123 (pathlib is slow)
                orphans = list(map(int, file.read().split()))
            if not orphans:
                return
            for orphan in orphans:
                os.kill(orphan, signal.SIGKILL)
                os.waitpid(orphan, 0)


if __name__ == "__main__":
    _, lifeline, grace, pass_fds, kind, *command = sys.argv
    descriptors = [int(descriptor) for descriptor in pass_fds.split(",") if descriptor]
    try:
        sys.exit(run_command(command, int(lifeline), float(grace), descriptors, is_server=kind == "server"))
    except OSError as error:
        sys.exit(str(error))
