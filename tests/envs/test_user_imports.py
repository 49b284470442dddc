"""Files that share a process each import the modules in their own folder."""

import sys

import pytest

from padless.batch import Completion
from padless.config import RewardConfig
from padless.rewards.combined import load_rewards
from tests.envs.helpers import example, say, started

GAME = """
class Game:
    def reset(self): ...
    def step(self, reply): return "", value(), True
"""
REWARD = "\ndef reward(completion, **row): return value()"
# Ways to import a local module: the files beside the user's file, and a `value()` that reads VALUE from them.
WAYS = {
    "at the top": ({"utils.py": "X = VALUE"}, "import utils\ndef value(): return utils.X"),
    "in a function": ({"utils.py": "X = VALUE"}, "def value():\n    from utils import X\n    return X"),
    "by name": (
        {"utils.py": "X = VALUE"},
        "from importlib import import_module\ndef value(): return import_module('utils').X",
    ),
    "after a change of the path": (
        {"utils.py": "X = VALUE"},
        "import os, sys\nsys.path.insert(0, os.path.dirname(__file__))\n"
        "def value():\n    import utils\n    return utils.X",
    ),
    "a package": (
        {
            "lib/__init__.py": "",
            "lib/a.py": "from lib.b import X",
            "lib/b.py": "from .c import X",
            "lib/c.py": "from settings import X",
            "settings.py": "X = VALUE",
        },
        "def value():\n    import lib.a\n    return lib.a.X",
    ),
    "a directory": ({"lib/a.py": "X = VALUE"}, "def value():\n    from lib import a\n    return a.X"),
    "in a spawned process": (
        {"utils.py": "def x(): return VALUE"},
        "import multiprocessing, utils\ndef x(): return utils.x()\n"
        "def value():\n    with multiprocessing.get_context('spawn').Pool(1) as pool: return pool.apply(x)",
    ),
}


def write(folder, files, value):
    for name, source in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(source.replace("VALUE", str(value)))


def rewards_in(path, games=None):
    return load_rewards(RewardConfig({"file": 1.0}, str(path)), environments=games)


def score(rewards):
    return rewards([Completion(example(), "", [], False)])[0].parts["file"]


@pytest.mark.parametrize(("files", "source"), WAYS.values(), ids=WAYS)
def test_an_environment_and_two_reward_files_each_import_their_own_modules(files, source, load, tmp_path):
    write(tmp_path, files, 1)
    games, rewards = load(f"\n{source}{GAME}"), []
    for value in (100, 200):
        write(tmp_path / f"judge{value}", files | {"mine.py": source + REWARD}, value)
        rewards.append(rewards_in(tmp_path / f"judge{value}/mine.py", games))
    assert list(map(score, rewards)) == [100, 200]
    assert say(games, started(games), "").reward == 1


def test_files_in_one_folder_share_their_modules(load, tmp_path, monkeypatch):
    """They share it even if a module of the same name comes earlier on `sys.path`."""
    write(tmp_path / "notebook", {"utils.py": "seen = [0]"}, 0)
    monkeypatch.setattr(sys, "path", [str(tmp_path / "notebook"), *sys.path])
    write(tmp_path, {"utils.py": "seen = []", "r.py": "from utils import seen\nvalue = seen.pop" + REWARD}, 0)
    games = load("\nimport utils; utils.seen.append(7)" + GAME)
    assert score(rewards_in(tmp_path / "r.py", games)) == 7


def test_an_installed_library_wins_over_a_local_module_of_the_same_name(tmp_path):
    source = "import json, yaml\ndef value(): return json.loads('1') + yaml.safe_load('2')"
    write(tmp_path, {"json.py": "", "yaml.py": source + REWARD}, 0)
    rewards = rewards_in(tmp_path / "yaml.py")
    assert score(rewards) == 3
    rewards.close()
