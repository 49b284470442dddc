"""Sends the live weights to vLLM servers over NCCL (`engine.transfer=nccl`).

No copy of the weights is kept, so a server can receive them only while training waits.
"""

import asyncio
import base64
import concurrent.futures
import os
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_EXCEPTION, Future
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import timedelta
from functools import partial
from queue import SimpleQueue
from typing import Any
from urllib.parse import urlsplit

import torch
import torch.distributed as dist
from accelerate.utils import patch_environment
from torch import Tensor

from padless.config import ModelConfig
from padless.engines.background import BackgroundLoop
from padless.engines.vllm.client import RequestRefused, ServerUnavailable, VllmClient
from padless.engines.vllm.nccl_version import require_recent_nccl, require_same_nccl
from padless.engines.vllm.weight_export import NamedTensors, stream_weights
from padless.engines.vllm.weight_sync import WeightUpdate
from padless.errors import UserError, first_line
from padless.model.fsdp import ParallelModel
from padless.model.heads import Policy
from padless.parallel.loopback import is_loopback, loopback_variables

ID_KEY = "0"  # where rank 0 of a ProcessGroupNCCL stores the id of its first communicator
INTERFACE = "NCCL_SOCKET_IFNAME"
POLL_SECONDS = 0.001
BUCKET_BYTES = 2**28  # of gathered tensors in one request, unless one tensor is larger
SECONDS_FOR_OTHERS = 2  # how long a paused server waits for the others, so that one gather serves all
# The time limit of one HTTP request and its NCCL calls. It must stay well below torch's ten-minute timeout
# for collectives, since the other ranks may be waiting in an all-gather.
MAX_SECONDS = 180
# Errors from a server that has restarted since the group was formed, or since the update began.
_RESTART_ERRORS = ("transfer not initialized", "must be called before", "without a matching")


def prepare_nccl(device: torch.device, urls: list[str]) -> None:
    """Make NCCL use an interface on which the servers can reach this process, or raise if it cannot.

    Call this before NCCL's first use, at which it picks one interface for the entire process.
    """
    if device.type != "cuda":
        raise UserError("engine.transfer=nccl needs GPUs, but this run is on a CPU. Remove that setting.")
    require_recent_nccl()
    loopback = loopback_variables()[INTERFACE]
    if all(is_loopback(str(urlsplit(url).hostname)) for url in urls):
        if not dist.is_initialized():  # otherwise the launcher has already chosen
            os.environ[INTERFACE] = loopback
    elif os.environ.get(INTERFACE) == loopback:
        raise UserError(
            "launch.sh restricts NCCL to the loopback interface in a single-machine run, so a vLLM server "
            "on another machine cannot join it. Set engine.transfer=folder, or start the run with torchrun."
        )


def open_group(world_size: int, device: torch.device, seconds: float) -> tuple[Any, bytes, Future[None]]:
    """Open a NCCL group with this process as rank 0. Return it, its id, and a future for the others' arrival.

    A vLLM server's worker processes join by that id, since they share no `torch.distributed` store with this
    process. `device` must have an index: torch keeps a communicator for each index, and would open a second
    one, which no server joins, for the first tensor. Each collective times out after `seconds`.
    """
    store, options = dist.HashStore(), dist.ProcessGroupNCCL.Options()
    options._timeout = timedelta(seconds=seconds)
    # torch reads this variable only when it creates a group. Without it, NCCL's watchdog kills this process
    # when a server dies.
    with patch_environment(TORCH_NCCL_BLOCKING_WAIT="1"):
        group = dist.ProcessGroupNCCL(store, 0, world_size, options)
    joined = _start_thread(partial(group.eager_connect_single_device, device))
    deadline = time.monotonic() + seconds
    while not store.check([ID_KEY]):
        if joined.done():
            joined.result()
        if time.monotonic() > deadline:
            raise RuntimeError("torch stored no id for the group")
        time.sleep(POLL_SECONDS)
    return group, store.get(ID_KEY), joined


def _start_thread(function: Callable[[], None]) -> Future[None]:
    """Call `function` on a daemon thread, which is abandoned if it hangs. NCCL's setup has no time limit."""
    future: Future[None] = Future()

    def call() -> None:
        try:
            function()
            future.set_result(None)
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=call, daemon=True).start()
    return future


class NcclConnection:
    """Speaks vLLM's weight-transfer protocol with one server, from the main thread of the main rank.

    Each server has its own NCCL group, so that one server's death leaves no other waiting in a broadcast.
    """

    def __init__(self, server: VllmClient, background: BackgroundLoop, device: torch.device) -> None:
        self._server, self._background, self._device = server, background, device
        self._seconds = min(server.attempt_timeout, MAX_SECONDS)
        self._group: Any = None
        self._restarts = server.restarts  # when the group was made

    def join(self) -> None:
        """Form a NCCL group with the server's processes, unless one was formed since its last restart."""
        if self._group is not None and self._restarts == self._server.restarts:
            return
        self.close()
        self._restarts = self._server.restarts
        with suppress(RequestRefused):  # it fails in an environment without pip
            require_same_nccl(self._server.url, self._request("/server_info", method="GET").result())
        world_size = 1 + self._request("/get_world_size", method="GET").result()["world_size"]
        try:
            group, unique_id, joined = open_group(world_size, self._device, self._seconds)
        except RuntimeError as error:
            raise ServerUnavailable(f"NCCL failed: {first_line(error)}") from None
        info = {"nccl_unique_id_b64": base64.b64encode(unique_id).decode(), "packed": False}
        info |= {"rank_offset": 1, "world_size": world_size}
        self._group, zero = group, torch.zeros(1, device=self._device)

        def warm_up() -> None:
            joined.result()
            group.allreduce([zero]).wait()  # as the server's processes do

        self._run_with_request(self._request("/init_weight_transfer_engine", {"init_info": info}), warm_up)

    def start(self) -> None:
        """Begin a weight update, first ending any that was interrupted."""
        try:
            self._request("/start_weight_update").result()
        except RequestRefused as error:
            if "already active" not in error.reason:
                raise
            with suppress(RequestRefused):  # the server ends the update even if it refuses its weights
                self.finish()
            self._request("/start_weight_update").result()

    def send(self, tensors: dict[str, Tensor]) -> None:
        info = {
            "names": list(tensors),
            "dtype_names": [str(tensor.dtype).removeprefix("torch.") for tensor in tensors.values()],
            "shapes": [list(tensor.shape) for tensor in tensors.values()],
        }

        group = self._group

        def broadcast() -> None:
            options = dist.BroadcastOptions()
            options.rootRank = 0
            for work in [group.broadcast([tensor], options) for tensor in tensors.values()]:
                work.wait()

        self._run_with_request(self._request("/update_weights", {"update_info": info}), broadcast)

    def finish(self) -> None:
        self._request("/finish_weight_update").result()

    def close(self) -> None:
        """Leave the NCCL group, and abort its collectives. The server stays in it until it joins another."""
        group, self._group = self._group, None
        if group is not None:
            concurrent.futures.wait([_start_thread(group.abort)], self._seconds)

    def _run_with_request(self, response: Future[Any], collectives: Callable[[], None]) -> None:
        """Run the trainer's NCCL calls, and wait for them and for the request that starts the server's.

        NCCL may never notice a dead server, so a failed request or the time limit ends the wait too.
        """
        work = _start_thread(collectives)
        concurrent.futures.wait([work, response], self._seconds, FIRST_EXCEPTION)
        failure = work.exception() if work.done() else TimeoutError("its calls did not finish")
        if failure:
            self.close()
            if not isinstance(failure, RuntimeError | TimeoutError):
                raise failure
            if isinstance(problem := response.exception(), ServerUnavailable | None):
                cause = f"{problem}; " if problem else ""
                raise ServerUnavailable(f"{cause}NCCL failed: {first_line(failure)}") from None
        response.result()

    def _request(self, route: str, body: Any = None, method: str = "POST") -> Future[Any]:
        """Start an HTTP request on the background thread, with a time limit."""

        async def call() -> Any:
            try:
                async with asyncio.timeout(self._seconds):
                    return await self._server.call(method, route, body)
            except TimeoutError:
                raise ServerUnavailable(f"it did not answer {route}") from None
            except RequestRefused as error:
                if any(words in error.reason for words in _RESTART_ERRORS):
                    raise ServerUnavailable(
                        "the server restarted while it was receiving the weights"
                    ) from None
                raise

        return self._background.start(call())


@dataclass
class _Transfer:
    """A paused server's request for one version of the weights."""

    connection: NcclConnection
    version: int
    since: float = field(default_factory=time.monotonic)
    sent: Future[None] = field(default_factory=Future)


class WeightBroadcaster:
    """Gathers the sharded weights once, and broadcasts them over NCCL to all servers that are waiting.

    The background thread queues the servers' requests, but the main thread sends the weights, because all
    ranks must take part in gathering them.
    """

    def __init__(
        self, weights: ParallelModel[Policy], source: ModelConfig, background: BackgroundLoop
    ) -> None:
        self._weights, self._source, self._background = weights, source, background
        self._connections: dict[VllmClient, NcclConnection] = {}
        self._incoming: SimpleQueue[_Transfer] = SimpleQueue()  # from the background's thread
        self._waiting: list[_Transfer] = []

    def prepare_update(self, number: int, logprobs: list[float]) -> WeightUpdate:
        """Return a `WeightUpdate` that is broadcast over NCCL when `send_pending` is called."""
        return WeightUpdate(number, logprobs, send=partial(self._request_transfer, number))

    def send_pending(self, version: int, servers_behind: int) -> None:
        """Broadcast the current weights to the servers that wait for `version`. All ranks must call it."""
        transfers = _apply(self._take_ready(version, servers_behind), NcclConnection.join)
        if not self._weights.ranks.sum(torch.tensor([len(transfers)])).item():
            return
        # Iterate to the end even if all servers have failed, because every rank must join every all-gather.
        for number, bucket in enumerate(_buckets(stream_weights(self._weights, self._source))):
            if not number:
                transfers = _apply(transfers, NcclConnection.start)
            transfers = _apply(transfers, partial(NcclConnection.send, tensors=bucket))
        for transfer in _apply(transfers, NcclConnection.finish):
            transfer.sent.set_result(None)

    def close(self) -> None:
        for connection in self._connections.values():
            connection.close()

    async def _request_transfer(self, version: int, server: VllmClient) -> None:
        if server not in self._connections:
            self._connections[server] = NcclConnection(server, self._background, self._weights.ranks.device)
        transfer = _Transfer(self._connections[server], version)
        transfer.sent.set_running_or_notify_cancel()  # so that only the main thread ends it
        self._incoming.put(transfer)
        await asyncio.wrap_future(transfer.sent)

    def _take_ready(self, version: int, servers_behind: int) -> list[_Transfer]:
        """Return the transfers for the servers that are paused and waiting for `version` of the weights.

        While fewer than `servers_behind` are waiting, return none for up to `SECONDS_FOR_OTHERS`, so that one
        gather of the weights can serve them all.
        """
        while not self._incoming.empty():
            self._waiting.append(self._incoming.get())
        for transfer in self._waiting:
            if transfer.version != version:
                transfer.sent.set_exception(ServerUnavailable("it lost weights that have since changed"))
        self._waiting = transfers = [transfer for transfer in self._waiting if transfer.version == version]
        if 0 < len(transfers) < servers_behind and time.monotonic() < transfers[0].since + SECONDS_FOR_OTHERS:
            return []
        self._waiting = []
        return transfers


def _apply(transfers: list[_Transfer], step: Callable[[NcclConnection], None]) -> list[_Transfer]:
    """Call `step` on each transfer's connection, and return the transfers for which it succeeded.

    A transfer for which it failed has its connection closed, and the error set on its future.
    """
    for transfer in transfers:
        try:
            step(transfer.connection)
        except (ServerUnavailable, UserError) as error:
            transfer.connection.close()
            transfer.sent.set_exception(error)
    return [transfer for transfer in transfers if not transfer.sent.done()]


def _buckets(tensors: NamedTensors) -> Iterator[dict[str, Tensor]]:
    """Yield tensors in dicts of about `BUCKET_BYTES`. The same dict is cleared and reused each time."""
    bucket: dict[str, Tensor] = {}
    num_bytes = 0
    for name, tensor in tensors:
        if bucket and num_bytes + tensor.nbytes > BUCKET_BYTES:
            yield bucket
            bucket.clear()
            num_bytes = 0
        bucket[name] = tensor
        num_bytes += tensor.nbytes
    if bucket:
        yield bucket
