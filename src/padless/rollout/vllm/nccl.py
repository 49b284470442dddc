"""A NCCL group of this process and a server's workers, which join it by its id and share no store with it."""

import os
import threading
import time
from concurrent.futures import Future
from datetime import timedelta
from typing import Any
from urllib.parse import urlsplit

import torch
import torch.distributed as dist
from accelerate.utils import patch_environment

from padless.errors import UserError
from padless.launch.torchrun import is_loopback, loopback_variables

ID_KEY = "0"  # where rank 0 of a ProcessGroupNCCL stores the id of its first communicator
INTERFACE = "NCCL_SOCKET_IFNAME"
POLL_SECONDS = 0.001


def prepare_nccl(device: torch.device, urls: list[str]) -> None:
    """Call it before NCCL's first use, when it chooses its interface for the whole process."""
    if device.type != "cuda":
        raise UserError("engine.transfer=nccl needs GPUs, and this run is on a CPU. Leave it out.")
    loopback = loopback_variables()[INTERFACE]
    if all(is_loopback(str(urlsplit(url).hostname)) for url in urls):
        if not dist.is_initialized():  # under a launcher, that has chosen
            os.environ[INTERFACE] = loopback
    elif os.environ.get(INTERFACE) == loopback:
        raise UserError(
            "On one machine launch.sh keeps NCCL on loopback, where a server on another cannot join it. "
            "Set engine.transfer=folder, or start the run with torchrun."
        )


def open_group(size: int, device: torch.device, seconds: float) -> tuple[bytes, Future[Any]]:
    """Its id, and the group once all have joined. This process is rank 0. A collective may take `seconds`."""
    store, options = dist.HashStore(), dist.ProcessGroupNCCL.Options()
    options._timeout = timedelta(seconds=seconds)
    # Read once, here. Without it a watchdog answers a server's death by ending this process.
    with patch_environment(TORCH_NCCL_BLOCKING_WAIT="1"):
        group = dist.ProcessGroupNCCL(store, 0, size, options)
    joined: Future[Any] = Future()

    def connect() -> None:
        try:
            group.eager_connect_single_device(device)
            joined.set_result(group)
        except Exception as error:
            joined.set_exception(error)

    # Nothing can interrupt NCCL's wait for the others. If they never come, the thread is left behind.
    threading.Thread(target=connect, daemon=True).start()
    deadline = time.monotonic() + seconds
    while not store.check([ID_KEY]):
        if joined.done():
            joined.result()
        if time.monotonic() > deadline:
            raise RuntimeError("torch stored no id for the group")
        time.sleep(POLL_SECONDS)
    return store.get(ID_KEY), joined
