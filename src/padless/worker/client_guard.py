"""Keeps an agent's prompts on this machine, if one of its clients is not given the endpoint's URL."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from padless.worker.processes import OWNER
from padless.worker.protocol import NO_URL

# The `openai` package reads the first. LiteLLM, LangChain and LlamaIndex also read the second.
URL_VARIABLES = ("OPENAI_BASE_URL", "OPENAI_API_BASE")
OPENAI_URL = "https://api.openai.com/v1"
BLOCKED_URL = f"{NO_URL}://127.0.0.1/v1"


@contextmanager
def guard_clients() -> Iterator[None]:
    """Give OpenAI clients a default URL that cannot be reached. Import the agent's file within the block.

    After the block, that holds for the code of episodes and for child processes. Reward functions run in this
    process too, and may call a real service on purpose, so `os.environ` shows them the URL as it was.
    """
    usual_url = next(filter(None, map(os.environ.get, URL_VARIABLES)), OPENAI_URL)
    usual = {name: os.environ.get(name, usual_url) for name in URL_VARIABLES}
    os.environ.update(dict.fromkeys(URL_VARIABLES, BLOCKED_URL))
    # By default, the OpenAI Agents SDK uploads a trace of every conversation to OpenAI.
    os.environ.setdefault("OPENAI_AGENTS_DISABLE_TRACING", "1")
    # A proxy must not get the calls to the endpoint, or their keys.
    exempt = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    if exempt != "*":
        hosts = ",".join(filter(None, (exempt, "127.0.0.1", "localhost")))
        os.environ.update(no_proxy=hosts, NO_PROXY=hosts)
    yield

    environ_class: Any = type(os.environ)

    class GuardedEnviron(environ_class):
        def __getitem__(self, name: str) -> Any:
            value = super().__getitem__(name)
            return usual.get(name, value) if value == BLOCKED_URL and not OWNER.get() else value

    os.environ.__class__ = GuardedEnviron
