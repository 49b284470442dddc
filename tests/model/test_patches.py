"""Each patch of another library is still needed, and still has its effect. No test reaches the network."""

import subprocess
import sys
from unittest import mock

import datasets
import pytest
from huggingface_hub import constants
from huggingface_hub.utils import build_hf_headers

from padless.model import patches

# bitsandbytes looks for its kernel only on a CPU with AVX512-BF16, so the script pretends to have one.
IMPORT_BITSANDBYTES = """
import importlib, sys, types
from padless.model.patches import import_bitsandbytes
assert not {"torch", "transformers"} & sys.modules.keys()

asked = []
kernels = sys.modules["kernels"] = types.ModuleType("kernels")
kernels.get_kernel = lambda name, **_: asked.append(name)

import torch
torch.library.register_kernel = lambda *args, **kwargs: lambda function: function

class PretendBf16:
    def find_spec(self, name, *_):
        if name == "bitsandbytes.backends.cpu.ops":
            sys.modules["bitsandbytes.functional"].has_avx512bf16 = lambda: True

sys.meta_path.insert(0, PretendBf16())
assert import_bitsandbytes() and sys.modules["kernels"] is kernels
print(len(asked))
importlib.reload(sys.modules["bitsandbytes.backends.cpu.ops"])
print(len(asked))
"""


def test_bitsandbytes_asks_the_hub_for_a_kernel_unless_padless_imports_it():
    if not patches.import_bitsandbytes():
        pytest.skip("needs bitsandbytes")
    result = subprocess.run([sys.executable, "-c", IMPORT_BITSANDBYTES], capture_output=True, text=True)
    assert result.stdout.split() == ["0", "1"], result.stderr
    assert result.stderr.count("Failed to load") == 1  # only the unpatched import warns


def test_the_hub_client_sends_no_telemetry_though_it_was_imported_first(monkeypatch):
    def sends_telemetry():
        return "torch/" in build_hf_headers(token=False)["user-agent"]

    monkeypatch.setattr("huggingface_hub.utils._headers.detect_agent", lambda: None)  # it asks the Hub
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", False)
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    assert sends_telemetry()  # the variable alone comes too late
    monkeypatch.delenv("HF_HUB_DISABLE_TELEMETRY")
    patches.disable_hub_telemetry()
    assert not sends_telemetry()
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "0")
    patches.disable_hub_telemetry()
    assert sends_telemetry()


def test_datasets_reports_no_load_to_its_download_counter(monkeypatch):
    monkeypatch.setattr(datasets.load, "get_session", session := mock.Mock())
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", True)
    datasets.load.increase_load_count("json")
    assert session.call_count == 1
    patches.disable_dataset_download_counts()
    datasets.load.increase_load_count("json")
    assert session.call_count == 1
