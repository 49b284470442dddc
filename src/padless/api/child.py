"""The run's process, as its caller sees it: what it prints, how it is stopped, and how it ended."""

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

from padless.api.staging import keep
from padless.errors import UserError
from padless.launch.caller import CALLER_FOLDER, read_reports

KEPT_CHARACTERS = 20_000  # of the end of stderr
POLL_SECONDS = 0.2


class RunFailed(RuntimeError):
    """A run ended on something other than a user's mistake. The message has its traceback."""


def run_child(command: list[str]) -> Path:
    """Returns the run's folder. Call it within `removing_afterwards`."""
    notes = keep("notes", lambda _: uuid4().hex)  # removed even if this process is killed
    child = _Child(command, str(notes))
    try:
        child.relay()
    except BaseException as error:
        child.stop()
        if folder := _folder(read_reports(notes)):
            error.add_note(f'To resume, add "checkpoint.resume": {folder!r} to the overrides.')
        raise
    facts, status = read_reports(notes), child.process.returncode
    if not status and "folder" in facts:
        return Path(facts["folder"])
    failure = _failure(facts, status, child.errors.strip())
    if folder := _folder(facts):
        failure.add_note(f"The run is in {folder}")
    raise failure


def _folder(facts: dict[str, str]) -> str | None:
    return facts["folder"] if "folder" in facts and Path(facts["folder"], "run.json").exists() else None


def _failure(facts: dict[str, str], status: int, errors: str) -> Exception:
    if "mistake" in facts:
        return UserError(facts["mistake"])
    if "traceback" in facts:
        return RunFailed(facts["traceback"].strip())
    if not status:
        return UserError("The recipe's file calls no function that is marked with @recipe.")
    if status == 1 and "folder" not in facts and errors and "Traceback (most recent call last)" not in errors:
        # Hydra's own words, or the launcher's.
        for advice in ("Set the environment variable HYDRA_FULL_ERROR", "Config search path:"):
            errors = errors.partition(advice)[0]
        return UserError(errors.strip().removeprefix("Error: "))
    if status == -signal.SIGKILL:
        return RunFailed("The run was killed, as happens when the machine is out of memory.")
    return RunFailed(f"The run ended with status {status}.\n{errors}".strip())


class _Child:
    def __init__(self, command: list[str], notes: str) -> None:
        # Jupyter sets FORCE_COLOR, which would have a terminal's progress bar drawn into a pipe.
        environment = {name: value for name, value in os.environ.items() if name != "FORCE_COLOR"}
        environment |= {
            CALLER_FOLDER: notes,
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
            start_new_session=True,  # or Ctrl-C would reach it twice, and the second does not wait
        )
        self.errors = ""
        self._pipes: dict[str, Any] = {"stdout": self.process.stdout, "stderr": self.process.stderr}
        self._decoders = {name: codecs.getincrementaldecoder("utf-8")("replace") for name in self._pipes}

    def relay(self) -> None:
        """Until it ends, and on this thread, whose prints a notebook puts under the cell."""
        with selectors.DefaultSelector() as selector:
            for name, pipe in self._pipes.items():
                selector.register(pipe, selectors.EVENT_READ, name)
            while selector.get_map():
                has_ended = self.process.poll() is not None
                if not (ready := selector.select(POLL_SECONDS)) and has_ended:
                    break  # a process that it left holds the pipes
                for key, _ in ready:
                    if data := os.read(key.fd, 1 << 16):
                        self._show(key.data, self._decoders[key.data].decode(data))
                    else:
                        selector.unregister(key.fileobj)
        self.process.wait()
        self._close()

    def stop(self) -> None:
        """As Ctrl-C does: it saves. Another interrupt does not wait for that."""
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
            self.errors = (self.errors + text)[-KEPT_CHARACTERS:]
        with suppress(OSError, ValueError):  # the pipe must be drained even if nobody is reading
            print(text, end="", file=getattr(sys, name), flush=True)

    def _close(self) -> None:
        while self._pipes:
            self._pipes.popitem()[1].close()
