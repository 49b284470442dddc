"""The data and rewards that `padless.train` is given do not outlive the call."""

import subprocess
import sys
import time
from contextlib import suppress

import pytest

import padless
from padless.api.staging import staging_scope
from padless.api.training import build_arguments

KEY = "sk-not-a-real-key"
GIVEN = {"dataset": [{"prompt": KEY}], "rewards": [lambda completion, key=KEY: len(key)]}
RECIPE = """
import os, runpy, sys
from padless.launch.error_reporting import report_to_caller

given = dict(each.split("=", 1) for each in sys.argv[1:])
assert runpy.run_path(given["reward.path"])["lambda"]("") == 17 and open(given["data.path"]).read()
report_to_caller("folder", os.path.dirname(__file__))
print("read")
"""


@pytest.fixture
def files_with_key(tmp_path, monkeypatch):
    """A function that lists the cache's files that contain the secret key."""
    monkeypatch.setenv("PADLESS_CACHE", str(cache := tmp_path / "cache"))
    return lambda: [f for f in cache.rglob("*") if f.is_file() and KEY.encode() in f.read_bytes()]


@pytest.mark.parametrize("ending", ["", "sys.exit(2)"])
def test_temporary_files_are_removed_however_the_run_ends(ending, files_with_key, tmp_path, capsys):
    (tmp_path / "recipe.py").write_text(RECIPE + ending)
    with suppress(padless.RunFailed):
        padless.train(tmp_path / "recipe.py", **GIVEN)
    assert capsys.readouterr().out == "read\n"
    assert not list((tmp_path / "cache/python").iterdir())


def test_concurrent_calls_share_temporary_files_until_the_last_ends(files_with_key):
    with staging_scope():
        first = build_arguments({}, **GIVEN)
        with staging_scope():
            assert build_arguments({}, **GIVEN) == first
        assert len(files_with_key()) == 2
    assert not files_with_key()


def test_temporary_files_are_removed_when_the_caller_is_killed(files_with_key, tmp_path):
    (tmp_path / "recipe.py").write_text(
        f"import os, sys\nprint({KEY!r} in open(sys.argv[-1].split('=')[1]).read(), file=open('seen', 'w'))\n"
        "os.kill(os.getppid(), 9)"
    )
    call = f"import padless; padless.train('recipe.py', dataset={GIVEN['dataset']})"
    assert subprocess.run([sys.executable, "-c", call], cwd=tmp_path, check=False).returncode == -9
    assert (tmp_path / "seen").read_text() == "True\n"
    deadline = time.monotonic() + 60
    while list((tmp_path / "cache/python").iterdir()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
