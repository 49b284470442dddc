"""How a run reports to the `padless.train` call that started it: one file for each report, in a folder."""

import os
from pathlib import Path
from typing import Literal

CALLER_FOLDER = "PADLESS_CALLER"  # the environment variable that names the folder


def report_to_caller(name: Literal["folder", "mistake", "traceback"], text: str) -> bool:
    """Write a report for `padless.train`. Return False if the run has no such caller, or the write fails."""
    try:
        Path(os.environ[CALLER_FOLDER], name).write_bytes(text.encode(errors="surrogateescape"))
    except (KeyError, OSError):
        return False
    return True


def read_reports(folder: Path) -> dict[str, str]:
    """Return the text of each report that the run has written, by name."""
    return {file.name: file.read_bytes().decode(errors="surrogateescape") for file in folder.iterdir()}
