"""Every change that padless makes to another library's modules or classes, each with its reason.

`tests/model/test_patches.py` fails when a library stops working the way that a patch assumes. Any layer may
import this module, since each library is imported only by the function that patches it.

Three larger mechanisms live with the code that they serve. `kernels/recurrent/interception.py` wraps the
recurrences of hybrid models. `selftest/cost/` makes the meta device stand in for a GPU. `worker/` adapts
Python's `random`, `signal` and imports, inside the process that runs users' code.
"""

import logging
import os
import sys
from importlib import import_module
from importlib.util import find_spec
from typing import Any


def import_bitsandbytes() -> bool:
    """Import bitsandbytes with the `kernels` package hidden from it, and return whether it is installed.

    On import, bitsandbytes uses `kernels` to download a CPU kernel from the Hub, which padless never runs.
    Call this before importing peft, which imports bitsandbytes too.
    """
    if "bitsandbytes" not in sys.modules and find_spec("bitsandbytes"):
        modules: dict[str, Any] = sys.modules
        kernels = modules.get("kernels")
        logger = logging.getLogger("bitsandbytes.backends.cpu.ops")  # warns that the kernel is missing
        modules["kernels"], logger.disabled = None, True
        try:
            import bitsandbytes  # noqa: F401
        finally:
            modules["kernels"], logger.disabled = kernels, False
            if not kernels:
                del modules["kernels"]
    return bool(sys.modules.get("bitsandbytes"))


def disable_hub_telemetry() -> None:
    """Turn off the Hub client's telemetry, unless the user has set `HF_HUB_DISABLE_TELEMETRY=0`.

    huggingface_hub reads the variable once, on import, which may have happened already. So its constant is
    set too.
    """
    from huggingface_hub import constants

    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    constants.HF_HUB_DISABLE_TELEMETRY = os.environ["HF_HUB_DISABLE_TELEMETRY"] != "0"


def disable_dataset_download_counts() -> None:
    """Stop `datasets` from reporting each load to its download counter, as it does even for local files."""
    import datasets

    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False


def import_pixtral_processor() -> Any:
    """Return transformers' `PixtralProcessor`, which Mistral 3 uses, even if torchvision is not installed.

    Its module imports one arithmetic function from a module that needs torchvision. The module of the Pillow
    image processor has the same function, and stands in during the import.
    """
    package = "transformers.models.pixtral"
    needs_torchvision = f"{package}.image_processing_pixtral"
    if not find_spec("torchvision"):
        sys.modules[needs_torchvision] = import_module(f"{package}.image_processing_pil_pixtral")
    try:
        return import_module(f"{package}.processing_pixtral").PixtralProcessor
    finally:
        if not find_spec("torchvision"):
            del sys.modules[needs_torchvision]
