"""The entry script of the subprocess that runs users' reward functions and environments."""

import os
import sys
from contextlib import suppress
from multiprocessing.connection import Connection


def main(channel: int) -> None:
    """Serve the trainer's requests, which arrive on the file descriptor `channel`."""
    os.set_inheritable(channel, False)
    with suppress(EOFError, ConnectionError):
        connection = Connection(channel)
        sys.path[:], gpu = connection.recv()
        # Import only after taking over the trainer's `sys.path`, to get the same installation of padless.
        from padless.worker.server import WorkerServer

        WorkerServer(connection, gpu).serve()


if __name__ == "__main__":
    main(int(sys.argv[1]))
elif __name__ == "__mp_main__":  # in a process that user code has spawned with `multiprocessing`
    from padless.worker.imports import install_import_hooks

    install_import_hooks()
