"""The worker's script: a server, and a parent that can kill it whatever users' code is doing."""

import ctypes
import os
import signal
import sys
import threading
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NoReturn

PR_SET_CHILD_SUBREAPER = 36


def keep(server: int, lifeline: int) -> NoReturn:
    """End the server when the trainer lets go or dies, and then every process that the server left."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)

    def watch() -> None:
        os.read(lifeline, 1)
        with suppress(ProcessLookupError):
            os.kill(server, signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()
    while (ended := os.wait())[0] != server:
        pass
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(server, signal.SIGKILL)
    # On Linux, those that left the server's group have become this process's children.
    with suppress(OSError):
        while orphans := Path(f"/proc/self/task/{os.getpid()}/children").read_text().split():
            for orphan in map(int, orphans):
                os.kill(orphan, signal.SIGKILL)
                os.waitpid(orphan, 0)
    status = os.waitstatus_to_exitcode(ended[1])
    os._exit(status if status >= 0 else 128 - status)


def main(channel: int, lifeline: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    if server := os.fork():
        os.close(channel)
        keep(server, lifeline)
    os.setsid()
    os.close(lifeline)
    os.set_inheritable(channel, False)
    with suppress(EOFError, ConnectionError):
        connection = Connection(channel)
        sys.path[:], gpu = connection.recv()
        from padless.worker.server import Server  # the trainer's path says which padless

        Server(connection, gpu).serve()


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
elif __name__ == "__mp_main__":  # in a process that users' code has spawned with `multiprocessing`
    from padless.worker.imports import keep_folders_apart

    keep_folders_apart()
