import pytest

from padless.config import RewardConfig
from padless.rewards.combined import load_rewards


@pytest.fixture
def load(tmp_path):
    """Return a function that writes `source` to a file and loads its rewards."""
    loaded = []

    def load(source, file="mine.py", context=None, weights=None, **settings):
        (tmp_path / file).write_text("import os, re, signal, sys, time\n" + source)
        config = RewardConfig({"file": 1.0} | (weights or {}), str(tmp_path / file), **settings)
        loaded.append(load_rewards(config, context=context))
        return loaded[-1]

    yield load
    for rewards in loaded:
        rewards.close()
