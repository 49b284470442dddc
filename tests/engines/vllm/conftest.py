"""A server for tests: the stand-in, or the real vLLM at PADLESS_VLLM_URL."""

import os
from pathlib import Path

import pytest

from padless.engines.vllm import shared_memory
from tests.engines.vllm.oracle import load
from tests.engines.vllm.plain_client import PlainClient


@pytest.fixture(scope="session")
def served_model(request):
    """The folder of the model that `server_url` serves."""
    if url := os.environ.get("PADLESS_VLLM_URL"):
        return Path(PlainClient(url).get("/v1/models")["data"][0]["root"])
    return request.getfixturevalue("model_folder")


@pytest.fixture
def server_url(request, served_model):
    """The URL of a server with its initial weights and weight version, and no adapters.

    A real server is restored to that state afterwards.
    """
    if url := os.environ.get("PADLESS_VLLM_URL"):
        yield url
        PlainClient(url).restore(served_model)
    else:
        yield request.getfixturevalue("stand_in").url


@pytest.fixture
def lora_server_url(server_url):
    """As `server_url`, but skips the test if the server loads no adapters."""
    if not PlainClient(server_url).loads_adapters():
        pytest.skip("needs --enable-lora and VLLM_ALLOW_RUNTIME_LORA_UPDATING=1")
    return server_url


@pytest.fixture
def shm(tmp_path_factory, monkeypatch):
    """An empty folder that stands in for /dev/shm."""
    monkeypatch.setattr(shared_memory, "SHARED_MEMORY", folder := tmp_path_factory.mktemp("shm"))
    return folder


@pytest.fixture
def http(server_url):
    return PlainClient(server_url)


@pytest.fixture(scope="session")
def reference(served_model):
    return load(served_model)
