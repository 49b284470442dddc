"""A machine or GPU that padless cannot use gives a short error."""

import sys

import pytest
import torch

from padless.errors import UserError
from padless.parallel import device
from tests.recipes.forked import Forked
from tests.recipes.lab import finish

# What torch does under a driver that is older than its CUDA.
OLD_DRIVER = """
import torch

def init():
    raise RuntimeError("The NVIDIA driver on your system is too old (found version 12020).")

torch.cuda.is_available, torch.cuda.device_count, torch.cuda.init = lambda: False, lambda: 8, init
"""
WINDOWS = """
import hydra, accelerate, torch.distributed.run, transformers.modeling_utils
sys.platform, sys.modules["resource"] = "win32", None
for name in [name for name in sys.modules if name.startswith("padless")]:  # importing it must work there too
    del sys.modules[name]
"""


def padless(setting, *arguments, folder, fails=True):
    (script := folder / "start.py").write_text(
        f"import sys\n{setting}\nfrom padless.cli import main\nmain()\n"
    )
    return finish(Forked([sys.executable, str(script), *arguments], folder), fails)


@pytest.mark.parametrize("command", ["sft", "launch grpo", "selftest"])
@pytest.mark.parametrize(
    ("setting", "words"),
    [(OLD_DRIVER, "driver on your system is too old"), (WINDOWS, "WSL 2")],
    ids=["old driver", "Windows"],
)
def test_an_unusable_os_or_gpu_gives_a_short_error_message(command, setting, words, tmp_path, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    errors = padless(setting, *command.split(), folder=tmp_path).stderr
    assert words in errors and len(errors.splitlines()) <= 2
    assert [path.name for path in tmp_path.iterdir()] == ["start.py"]


def test_help_and_cpu_runs_still_work_under_an_old_driver(model_folder, tmp_path, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert "max_tokens" in padless(OLD_DRIVER, "sft", "--help", folder=tmp_path, fails=False).stdout
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "-1")
    smoke = [f"model.name_or_path={model_folder}", "debug=smoke"]
    assert "device     cpu" in padless(OLD_DRIVER, "sft", *smoke, folder=tmp_path, fails=False).stdout


def test_a_gpu_that_torch_cannot_see_is_detected_by_its_device_file(tmp_path, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(device, "DEVICE_FILES", tmp_path)
    (tmp_path / "nvidiactl").touch()  # a driver alone is no card
    assert not device.wants_gpu()
    (tmp_path / "nvidia0").touch()
    with pytest.raises(
        UserError, match=r"has a GPU, but torch .* cannot use it: (Torch not compiled|Found no)"
    ):
        device.wants_gpu()


def test_a_gpu_that_the_torch_build_has_no_kernels_for_raises_with_advice(monkeypatch):
    def on_a_v100(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device\nAdvice.")

    monkeypatch.setattr(torch, "ones", on_a_v100)
    with pytest.raises(UserError, match=r"no kernel image .*\nInstall a build of torch that suits the card"):
        device.prepare_gpu(torch.device("cuda"))
