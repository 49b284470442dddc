"""MERGED: write this module's docstring."""

import logging
import sys
from importlib.util import find_spec
from typing import Any


def import_bitsandbytes() -> bool:
    """False if it is not installed. Where it finds `kernels`, it asks the Hub for one that we never run."""
    if "bitsandbytes" not in sys.modules and find_spec("bitsandbytes"):
        modules: dict[str, Any] = sys.modules
        kernels, log = modules.get("kernels"), logging.getLogger("bitsandbytes.backends.cpu.ops")
        modules["kernels"], log.disabled = None, True
        try:
            import bitsandbytes  # noqa: F401
        finally:
            modules["kernels"], log.disabled = kernels, False
            if not kernels:
                del modules["kernels"]
    return bool(sys.modules.get("bitsandbytes"))
