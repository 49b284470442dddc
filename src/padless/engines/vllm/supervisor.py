"""Keeps a vLLM server running for as long as a run lasts, and no longer."""

import http.client
import os
import signal
import subprocess
import threading
from collections import deque
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path

import psutil

from padless.engines.vllm.server_command import ServerCommand
from padless.terminal import warn
from padless.worker.guard import guarded_command

RESTARTS = 3
POLL_SECONDS = 0.1
LINES_SHOWN = 30  # from the end of the log of a server that failed
SECONDS_TO_EXIT = 15  # between SIGTERM and SIGKILL


class ServerSupervisor:
    """Runs one vLLM server from a background thread, and restarts it up to `RESTARTS` times.

    It calls `stop_run` if the server never becomes healthy, or dies too often.
    """

    def __init__(
        self, command: ServerCommand, address: tuple[str, int], log: Path, stop_run: Callable[[], None]
    ):
        self._argv, self._environment = command.args, os.environ | command.env
        self._address, self._log, self._stop_run = address, log, stop_run
        self._was_healthy, self._closing = False, threading.Event()
        self._thread = threading.Thread(target=self._supervise, daemon=True)
        self.failure: str | None = None  # the reason, if `stop_run` was called

    def start(self) -> None:
        self._thread.start()

    def close(self) -> None:
        """Stop the server, and return once it and its children are gone."""
        self._closing.set()
        if self._thread.is_alive():
            self._thread.join()

    def _supervise(self) -> None:
        try:
            for restarts in range(RESTARTS + 1):
                if restarts:
                    warn(
                        f"vLLM has ended. Starting it again, {restarts} of {RESTARTS} times. See {self._log}"
                    )
                self._run_once()
                if self._closing.is_set():
                    return
                if not self._was_healthy:
                    break
            what = f"ended {RESTARTS + 1} times" if self._was_healthy else "did not start"
            with self._log.open(errors="replace") as lines:
                self.failure = f"vLLM {what}. {self._log} ends with:\n{''.join(deque(lines, LINES_SHOWN))}"
        except OSError as error:
            self.failure = f"Cannot run vLLM: {error}"
        self._stop_run()

    def _run_once(self) -> None:
        command = guarded_command(self._argv, lifeline=0, grace=SECONDS_TO_EXIT, is_server=True)
        with self._log.open("ab") as log:
            guard = subprocess.Popen(
                command,
                env=self._environment,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                start_new_session=True,  # Ctrl-C is for the run, which may need the server to finish its step
            )
        with guard:  # on exit this closes the guard's stdin, which is its lifeline, and waits
            while guard.poll() is None and not self._closing.wait(POLL_SECONDS):
                self._was_healthy = self._was_healthy or self._is_healthy()
        if guard.returncode < 0:  # the guard itself was killed, and has left the server in its session
            for pid in psutil.pids():
                with suppress(ProcessLookupError, PermissionError):
                    if os.getsid(pid) == guard.pid:
                        os.kill(pid, signal.SIGKILL)

    def _is_healthy(self) -> bool:
        connection = http.client.HTTPConnection(*self._address, timeout=1)  # it ignores proxy variables
        with closing(connection), suppress(OSError, http.client.HTTPException):
            connection.request("GET", "/health")
            return connection.getresponse().status == 200
        return False
