"""What a run tells `padless.train`, if that started it: a file for each fact, in a folder of the caller's."""

import os
from pathlib import Path
from typing import Literal

CALLER_FOLDER = "PADLESS_CALLER"

Fact = Literal["folder", "mistake", "traceback"]


def report_to_caller(fact: Fact, text: str) -> bool:
    """Whether there is one to tell."""
    try:
        Path(os.environ[CALLER_FOLDER], fact).write_bytes(text.encode(errors="surrogateescape"))
    except (KeyError, OSError):
        return False
    return True


def read_reports(folder: Path) -> dict[str, str]:
    return {file.name: file.read_bytes().decode(errors="surrogateescape") for file in folder.iterdir()}
