"""Settings of the whole process, made once before the first job."""

import atexit
import ctypes
import gc
import os
import platform

from padless.parallel.device import require_unix

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h


def prepare_process() -> None:
    require_unix()
    # The libraries' million objects live as long as the process. Sweeping them only costs seconds.
    gc.freeze()
    atexit.register(gc.freeze)

    import transformers
    from huggingface_hub import constants

    # Nothing leaves the machine but the downloads that the user asked for.
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    constants.HF_HUB_DISABLE_TELEMETRY = os.environ["HF_HUB_DISABLE_TELEMETRY"] != "0"
    os.environ.setdefault("DISABLE_SAFETENSORS_CONVERSION", "1")  # or transformers asks the Hub to convert
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()

    if platform.libc_ver()[0] == "glibc" and "MALLOC_MMAP_THRESHOLD_" not in os.environ:
        # Keep freed tensors' pages. Handing them back makes every step fault them in again.
        # docs/benchmarks.md has the gain.
        for option in (M_TRIM_THRESHOLD, M_MMAP_THRESHOLD):
            ctypes.CDLL(None).mallopt(option, 2**31 - 1)
