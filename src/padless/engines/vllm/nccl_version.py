"""Makes vLLM use the same version of NCCL as the trainer, since NCCL refuses a group of mixed versions.

vLLM pins its own torch, which brings its own NCCL. `VLLM_NCCL_SO_PATH` makes it load another.
"""

import ctypes
import re
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from padless.errors import UserError

LIBRARY_VARIABLE = "VLLM_NCCL_SO_PATH"
OLDEST_FOR_VLLM = (2, 29, 7)  # vLLM 0.36 does not load an older library, which lacks `ncclCommSuspend`


class NcclLibrary(NamedTuple):
    """The file and the version of an NCCL library."""

    path: str
    version: tuple[int, int, int]

    @property
    def suits_vllm(self) -> bool:
        return self.version >= OLDEST_FOR_VLLM


def find_nccl() -> NcclLibrary | None:
    """Return the NCCL library that torch has loaded, or None if it has none or has it built in.

    `torch.cuda.nccl.version()` is the version that torch was compiled with, which may be another.
    """
    with suppress(OSError, AttributeError):  # only Linux lists a process's libraries
        for mapping in psutil.Process().memory_maps():
            if Path(mapping.path).name.startswith("libnccl.so"):
                code = ctypes.c_int()
                ctypes.CDLL(mapping.path).ncclGetVersion(ctypes.byref(code))
                return NcclLibrary(
                    mapping.path, (code.value // 10000, code.value // 100 % 100, code.value % 100)
                )
    return None


def require_recent_nccl() -> None:
    if (library := find_nccl()) and not library.suits_vllm:
        raise UserError(
            f"engine.transfer=nccl needs NCCL {_dotted(OLDEST_FOR_VLLM)} or later, as vLLM does, but torch "
            f"has loaded {_dotted(library.version)}. Install torch 2.13 or later, or set "
            "engine.transfer=auto."
        )


def require_same_nccl(url: str, server_info: dict[str, Any]) -> None:
    """Raise if a server's `/server_info` shows that it has another version of NCCL than this process.

    That shows only the installed packages, so a server that was given a library by path passes.
    """
    packages = server_info["system_env"]["pip_packages"] or ""
    installed = re.findall(r"^nvidia[-_]nccl[-_]cu\d+==(\d+\.\d+\.\d+)", packages, re.MULTILINE)
    if server_info["vllm_env"].get(LIBRARY_VARIABLE) or not installed or not (library := find_nccl()):
        return
    if (version := _dotted(library.version)) not in installed:
        raise UserError(
            f"The vLLM server at {url} has NCCL {installed[0]} and this run has {version}, which cannot "
            f"connect. Start the server with `padless serve`, or with {LIBRARY_VARIABLE}={library.path}. Or "
            "set engine.transfer=auto."
        )


def _dotted(version: tuple[int, int, int]) -> str:
    return ".".join(map(str, version))
