"""Shows a run's error: on stderr, or in a file if `padless.train` started the run and will raise it."""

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
    """Pass an error or the run's folder to the `padless.train` call that started this process, in a file.

    Return False if `padless.train` did not start it, or the write fails.
    """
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
    """Read the files that a training subprocess left in `folder` for the `padless.train` that started it.

    Return each file's text by its name. "folder" has the path of the run's output folder. After a failure,
    "mistake" has an error message for the user, or "traceback" has a traceback.
    """
    return {file.name: file.read_bytes().decode(errors="surrogateescape") for file in folder.iterdir()}
