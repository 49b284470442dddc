"""The worker's script: a server, and a parent that can kill it whatever users' code is doing."""

import ctypes
import os
import signal
import sys
import threading
import time
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NoReturn

PR_SET_CHILD_SUBREAPER = 36


def keep(server: int, lifeline: int, grace: int) -> NoReturn:
    """End the server when the trainer says so, or `grace` seconds after it dies. Then end what it left."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)

    def watch() -> None:
        if not os.read(lifeline, 1):  # the trainer has died without a word
            time.sleep(grace)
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


def main(channel: int, lifeline: int, grace: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    if server := os.fork():
        os.close(channel)
        keep(server, lifeline, grace)
    os.setsid()
    os.close(lifeline)
    os.set_inheritable(channel, False)
    with suppress(EOFError, ConnectionError):
        connection = Connection(channel)
        sys.path[:], gpu = connection.recv()
        from padless.worker.server import WorkerServer

        WorkerServer(connection, gpu).serve()


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
elif __name__ == "__mp_main__":  # in a process that users' code has spawned with `multiprocessing`
    from padless.worker.imports import install_import_hooks

    install_import_hooks()
