"""The child process of `padless.train`: relaying its output, stopping it, and raising its error."""

import codecs
import os
import selectors
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any
from uuid import uuid4

from padless.api.staging import stage
from padless.errors import UserError
from padless.launch.error_reporting import CALLER_FOLDER, read_reports

STDERR_TAIL_CHARACTERS = 20_000
POLL_SECONDS = 0.2


class RunFailed(RuntimeError):
    """The run failed for a reason other than a user's mistake. The message holds the run's traceback."""


def run_child(command: list[str]) -> Path:
    """Run a recipe's command in a child process, and return the run's folder.

    The child reports its result in a temporary folder. Call this inside `with staging_scope():`, which
    removes that folder afterwards.
    """
    reports_folder = stage("notes", lambda _: uuid4().hex)  # removed even if this process is killed
    child = _ChildProcess(command, str(reports_folder))
    try:
        child.relay()
    except BaseException as error:
        child.stop()
        if folder := _started_folder(read_reports(reports_folder)):
            error.add_note(f'To resume, add "checkpoint.resume": {folder!r} to the overrides.')
        raise
    reports, status = read_reports(reports_folder), child.process.returncode
    if not status and "folder" in reports:
        return Path(reports["folder"])
    failure = _explain_failure(reports, status, child.stderr_tail.strip())
    if folder := _started_folder(reports):
        failure.add_note(f"The run is in {folder}")
    raise failure


def _started_folder(reports: dict[str, str]) -> str | None:
    """Return the run's output folder, or None if the run ended before it wrote `run.json` there.

    `reports` is the temporary folder in which the child process leaves messages for its parent.
    """
    return reports["folder"] if "folder" in reports and Path(reports["folder"], "run.json").exists() else None


def _explain_failure(reports: dict[str, str], status: int, stderr: str) -> Exception:
    """Return the exception that describes why the child process gave no result."""
    if "mistake" in reports:
        return UserError(reports["mistake"])
    if "traceback" in reports:
        return RunFailed(reports["traceback"].strip())
    if not status:
        return UserError("The recipe's file calls no function that is marked with @recipe.")
    is_plain_message = stderr and "Traceback (most recent call last)" not in stderr
    if status == 1 and "folder" not in reports and is_plain_message:
        # Hydra or the launcher printed a message before the run began.
        for advice in ("Set the environment variable HYDRA_FULL_ERROR", "Config search path:"):
            stderr = stderr.partition(advice)[0]
        return UserError(stderr.strip().removeprefix("Error: "))
    if status == -signal.SIGKILL:
        return RunFailed("The run was killed, as happens when the machine is out of memory.")
    return RunFailed(f"The run ended with status {status}.\n{stderr}".strip())


class _ChildProcess:
    """A running recipe whose stdout and stderr are copied to the caller's."""

    def __init__(self, command: list[str], reports_folder: str) -> None:
        # Jupyter sets FORCE_COLOR, which would have a terminal's progress bar drawn into a pipe.
        environment = {name: value for name, value in os.environ.items() if name != "FORCE_COLOR"}
        environment |= {
            CALLER_FOLDER: reports_folder,
            "PYTHONPATH": os.pathsep.join(str(Path(path).absolute()) for path in sys.path),
            "PYTHONIOENCODING": "utf-8:backslashreplace",
            "PYTHONUNBUFFERED": "1",
        }
        self.process = subprocess.Popen(
            command,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,  # or it would get each Ctrl-C twice, and not wait to save
        )
        self.stderr_tail = ""
        self._pipes: dict[str, Any] = {"stdout": self.process.stdout, "stderr": self.process.stderr}
        self._decoders = {name: codecs.getincrementaldecoder("utf-8")("replace") for name in self._pipes}

    def relay(self) -> None:
        """Print the child's output until it ends. It uses this thread, so a notebook shows it in the cell."""
        with selectors.DefaultSelector() as selector:
            for name, pipe in self._pipes.items():
                selector.register(pipe, selectors.EVENT_READ, name)
            while selector.get_map():
                has_ended = self.process.poll() is not None
                if not (ready := selector.select(POLL_SECONDS)) and has_ended:
                    break  # a process that outlived the child is keeping the pipes open
                for key, _ in ready:
                    if data := os.read(key.fd, 1 << 16):
                        self._show(key.data, self._decoders[key.data].decode(data))
                    else:
                        selector.unregister(key.fileobj)
        self.process.wait()
        self._close()

    def stop(self) -> None:
        """Send Ctrl-C and wait for the run to save. A second interrupt kills the run at once."""
        self.process.send_signal(signal.SIGINT)
        try:
            self.relay()
        finally:
            if self.process.poll() is None:
                with suppress(ProcessLookupError):
                    os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()
            self._close()

    def _show(self, name: str, text: str) -> None:
        if name == "stderr":
            self.stderr_tail = (self.stderr_tail + text)[-STDERR_TAIL_CHARACTERS:]
        with suppress(OSError, ValueError):  # the pipe must be drained even if nobody is reading
            print(text, end="", file=getattr(sys, name), flush=True)

    def _close(self) -> None:
        while self._pipes:
            self._pipes.popitem()[1].close()
