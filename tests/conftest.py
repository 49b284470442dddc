"""Settings and fixtures that all the tests share."""

import gc
import os
import sys
from contextlib import ExitStack

import pytest

from tests import faster_configs

# Set before any library reads them, and inherited by the recipes that tests start.
os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", WANDB_MODE="offline", OMP_NUM_THREADS="1")
os.environ.update(WANDB_ERROR_REPORTING="false", TOKENIZERS_PARALLELISM="false")
faster_configs.install()
os.fsync = lambda descriptor: None  # it matters only when the machine fails, and tests kill just processes


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Freeze the imported libraries' million objects, or every garbage collection would scan them."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.set_threshold(50_000)  # at the default of 700, Hydra and Dynamo trigger constant collections
        gc.enable()


@pytest.fixture(scope="module", autouse=True)
def freeze_late_imports():
    """Also freeze what a module's tests have imported, since every run of a recipe collects garbage."""
    yield
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def configured_like_a_run():
    """Apply the library settings that a run makes, or they would depend on whether a recipe has run yet."""
    if "transformers" in sys.modules:
        from padless.launch.process import configure_hugging_face

        configure_hugging_face()


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    for name in ("PADLESS_CACHE", "WANDB_DATA_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR"):
        os.environ[name] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def attention_is_checked_once(request):
    """Skip repeated start-up checks, except in a test that takes `monkeypatch` and may break a kernel."""
    with ExitStack() as undo:
        if "padless.model.select_kernels" in sys.modules and "monkeypatch" not in request.fixturenames:
            from tests.once import attention_checked_once

            for patch in attention_checked_once():
                undo.enter_context(patch)
        yield


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    from tests.tiny import save_tiny

    return save_tiny(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def lab(tmp_path_factory, model_folder):
    from tests.recipes.lab import Lab

    return Lab(tmp_path_factory.mktemp("lab"), model_folder)


@pytest.fixture
def stand_in(model_folder):
    from tests.engines.vllm.stand_in.server import StandIn

    with StandIn(model_folder) as server:
        yield server
