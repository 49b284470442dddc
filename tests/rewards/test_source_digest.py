"""The hash by which a resume notices that a user's code has changed."""

import shutil

import pytest

from padless.worker.imports import source_digest

FILES = {
    "mine.py": "import json, near\nraise SystemExit\ndef reward(p, c):\n    from checks.units import metres",
    "near.py": "import mine\nfrom loose import part",
    "loose/part.py": "",
    "checks/__init__.py": "",
    "checks/units.py": "from . import tables",
    "checks/tables.py": "def broken(:",
    "unused.py": "",
}


def digest(folder):
    return source_digest(str(folder / "mine.py"))


@pytest.mark.parametrize("edited", FILES)
def test_a_reward_files_hash_changes_with_the_local_modules_that_it_imports(tmp_path, edited):
    for name, source in FILES.items():
        (tmp_path / "a" / name).parent.mkdir(exist_ok=True)
        (tmp_path / "a" / name).write_text(source)
    copy = shutil.copytree(tmp_path / "a", tmp_path / "b")
    (copy / edited).write_text(FILES[edited] + "\nLIMIT = 2")
    assert (digest(copy) == digest(tmp_path / "a")) == (edited == "unused.py")


def test_a_missing_file_has_no_digest(tmp_path):
    assert source_digest(None) is None
    assert digest(tmp_path) is None
