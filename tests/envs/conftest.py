import pytest

from padless.config import EnvConfig
from padless.envs.environments import Environments
from padless.envs.run_context import RunContext


@pytest.fixture
def load(tmp_path):
    """Return a function that writes `source` to a file, with its line numbers intact, and loads it."""
    loaded = []

    def load(source, name="text", context=None, **settings):
        (tmp_path / "mine.py").write_text("import asyncio, os, sys, threading, time" + source)
        config = EnvConfig(name, str(tmp_path / "mine.py"), **settings)
        loaded.append(Environments(config, None, context or RunContext()))
        return loaded[-1]

    yield load
    for environments in loaded:
        environments.close()
