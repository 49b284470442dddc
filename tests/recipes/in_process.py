"""Runs a recipe inside the test's own process, and returns what its command would have printed."""

import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack, chdir, contextmanager, redirect_stderr, redirect_stdout
from functools import cache
from pathlib import Path
from unittest import mock

from padless.launch.process import show_error
from padless.paths import bundled
from padless.run import load_recipe

load_bundled = cache(load_recipe)  # no test edits these, and a schema that is loaded again is typed again


def run_in_process(command, cwd, fails=False):
    """Run `[python, script, *arguments]` through `Recipe.run`. `fails` says whether it must raise.

    The working directory and the environment are restored afterwards. A recipe that patches a module,
    changes a limit of its process or needs a signal must run in a forked process instead.
    """
    _, script, *arguments = map(str, command)
    load = load_bundled if Path(script).parent == bundled("recipes") else load_recipe
    status = 0
    with (
        chdir(cwd),
        mock.patch.dict(os.environ),
        capture(1, redirect_stdout) as stdout,
        capture(2, redirect_stderr) as stderr,
    ):
        try:
            load(script).run(arguments)
        except Exception as error:
            if not fails:
                raise
            status = 1
            show_error(error)
    assert bool(status) == fails, "the run should have failed"
    return subprocess.CompletedProcess(command, status, stdout[0], stderr[0])


@contextmanager
def capture(descriptor, redirect):
    """Collect what this process and its children write to stdout or stderr, as the only item of a list.

    The text is also passed on, so that pytest shows it when a test fails.
    """
    captured = []
    with tempfile.TemporaryFile("a+", buffering=1, errors="backslashreplace") as file:
        try:
            with ExitStack() as undo:
                original = os.dup(descriptor)
                undo.callback(os.close, original)
                undo.callback(os.dup2, original, descriptor)
                os.dup2(file.fileno(), descriptor)
                undo.enter_context(redirect(file))
                yield captured
        finally:
            file.seek(0)
            captured.append(file.read())
            print(captured[0], end="", file=sys.stdout if descriptor == 1 else sys.stderr)
