"""Runs a command, and ends it with all its children when stdin closes or the command ends.

This is a script, started as the leader of a process group. The system closes stdin however the launcher ends.
"""

import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from io import BufferedReader

SECONDS_TO_EXIT = 15  # between SIGTERM and SIGKILL


def main() -> None:
    signal.signal(signal.SIGTERM, lambda *_: None)  # a handler, since the command would inherit SIG_IGN
    try:
        server = subprocess.Popen(
            sys.argv[1:], stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        )
        relay = threading.Thread(target=_relay, args=[server.stdout], daemon=True)
        relay.start()
        threading.Thread(target=_stop_with_the_launcher, daemon=True).start()
        status = server.wait()
        # Its children get time to free their shared memory. The output ends with the last of them.
        os.killpg(os.getpid(), signal.SIGTERM)
        relay.join(SECONDS_TO_EXIT)
        print(f"The server ended with status {status}.", flush=True)
    except OSError as error:
        print(error, flush=True)
    finally:
        _kill_group()


def _relay(output: BufferedReader) -> None:
    for text in iter(output.read1, b""):
        with suppress(OSError):  # a full disk must not block the server
            os.write(1, text)


def _stop_with_the_launcher() -> None:
    os.read(0, 1)
    os.killpg(os.getpid(), signal.SIGTERM)
    threading.Timer(SECONDS_TO_EXIT, _kill_group).start()


def _kill_group() -> None:
    os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    main()
