"""How a run reports to whoever started it: on stderr, or in files for a waiting `padless.train` call."""

import errno
import os
import sys
import traceback
from contextlib import suppress
from pathlib import Path
from typing import Literal

from padless.errors import UserError
from padless.terminal import printable

DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EACCES)
CALLER_FOLDER = "PADLESS_CALLER"  # the environment variable that names the folder


def report_to_caller(name: Literal["folder", "mistake", "traceback"], text: str) -> bool:
    """Write a report for `padless.train`. Return False if the run has no such caller, or the write fails."""
    try:
        Path(os.environ[CALLER_FOLDER], name).write_bytes(text.encode(errors="surrogateescape"))
    except (KeyError, OSError):
        return False
    return True


def show_error(error: BaseException) -> None:
    """Print a user's mistake or a disk error as one message, and any other error with its traceback."""
    is_disk_error = isinstance(error, OSError) and error.errno in DISK_ERRORS
    with suppress(OSError):  # the terminal may be gone
        if (isinstance(error, UserError) or is_disk_error) and os.environ.get("HYDRA_FULL_ERROR") != "1":
            text = printable(str(error))
            if not report_to_caller("mistake", text):
                print(f"Error: {text}", file=sys.stderr)
        elif not isinstance(error, KeyboardInterrupt):
            text = printable("".join(traceback.format_exception(error)))
            if not report_to_caller("traceback", text):
                print(text, file=sys.stderr)
        sys.stderr.flush()


def read_reports(folder: Path) -> dict[str, str]:
    """Return the text of each report that the run has written, by name."""
    return {file.name: file.read_bytes().decode(errors="surrogateescape") for file in folder.iterdir()}
