"""A NCCL group of this process and a server's workers, which join it by its id and share no store with it."""

import asyncio
import base64
import concurrent.futures
import os
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future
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
from padless.engines.vllm.weight_export import NamedTensors, stream_weights
from padless.engines.vllm.weight_sync import WeightUpdate
from padless.errors import UserError, first_line
from padless.model.heads import Policy
from padless.parallel.fsdp import ParallelModel
from padless.parallel.loopback import is_loopback, loopback_variables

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


# MERGED: vLLM's protocol for weights over NCCL, with one server. The main thread of the main rank speaks it.

# For one request. The other ranks may be waiting in a gather, which torch gives ten minutes.
MAX_SECONDS = 180
# What a server says that has restarted since the group was made, or since the update began.
_FORGOTTEN = ("transfer not initialized", "must be called before", "without a matching")


class NcclConnection:
    """Each server has a group of its own, so that one's death leaves no other waiting in a broadcast."""

    def __init__(self, server: VllmClient, background: BackgroundLoop, device: torch.device) -> None:
        self._server, self._background, self._device = server, background, device
        self._seconds = min(server.patience, MAX_SECONDS)
        self._group: Any = None
        self._restarts = server.restarts  # when the group was made

    def join(self) -> None:
        """Unless the server is in the group already."""
        if self._group is not None and self._restarts == self._server.restarts:
            return
        self.close()
        self._restarts = self._server.restarts
        size = 1 + self._ask("/get_world_size", method="GET").result()["world_size"]
        try:
            unique_id, joined = open_group(size, self._device, self._seconds)
        except RuntimeError as error:
            raise ServerUnavailable(f"NCCL failed: {first_line(error)}") from None
        info = {"nccl_unique_id_b64": base64.b64encode(unique_id).decode(), "packed": False}
        info |= {"rank_offset": 1, "world_size": size}
        answer = self._ask("/init_weight_transfer_engine", {"init_info": info})

        def warm_up() -> None:
            concurrent.futures.wait([joined, answer], return_when=FIRST_COMPLETED)
            if not joined.done():
                raise RuntimeError("the server did not join the group")
            self._group = joined.result()
            if not answer.done():
                self._group.allreduce([torch.zeros(1, device=self._device)]).wait()  # as the workers do

        self._beside(answer, warm_up)

    def start(self) -> None:
        try:
            self._ask("/start_weight_update").result()
        except RequestRefused as error:
            if "already active" not in error.reason:
                raise
            with suppress(
                RequestRefused
            ):  # it ends an update that broke off, even where it refuses the weights
                self.finish()
            self._ask("/start_weight_update").result()

    def send(self, tensors: dict[str, Tensor]) -> None:
        info = {
            "names": list(tensors),
            "dtype_names": [str(tensor.dtype).removeprefix("torch.") for tensor in tensors.values()],
            "shapes": [list(tensor.shape) for tensor in tensors.values()],
        }

        def broadcast() -> None:
            options = dist.BroadcastOptions()
            options.rootRank = 0
            for work in [self._group.broadcast([tensor], options) for tensor in tensors.values()]:
                work.wait()

        self._beside(self._ask("/update_weights", {"update_info": info}), broadcast)

    def finish(self) -> None:
        self._ask("/finish_weight_update").result()

    def close(self) -> None:
        """The server leaves the group when it joins another."""
        self._abort()
        self._group = None

    def _abort(self) -> None:
        """From any thread. It ends the collectives that wait for the server."""
        if (group := self._group) is not None:
            with suppress(RuntimeError):
                group.abort()

    def _beside(self, answer: Future[Any], collectives: Callable[[], None]) -> None:
        """The server answers once it has made the same collectives."""
        try:
            collectives()
        except RuntimeError as error:
            self._abort()
            if isinstance(problem := answer.exception(), ServerUnavailable | None):
                cause = f"{problem}; " if problem else ""
                raise ServerUnavailable(f"{cause}NCCL failed: {first_line(error)}") from None
        answer.result()

    def _ask(self, route: str, body: Any = None, method: str = "POST") -> Future[Any]:
        async def call() -> Any:
            try:
                async with asyncio.timeout(self._seconds):
                    return await self._server.call(method, route, body)
            except TimeoutError:
                raise ServerUnavailable(f"it did not answer {route}") from None
            except RequestRefused as error:
                if any(words in error.reason for words in _FORGOTTEN):
                    raise ServerUnavailable("it restarted while it was sent the weights") from None
                raise

        async def call_or_abort() -> Any:
            try:
                return await call()
            except Exception:
                if body:  # so it has collectives, in which NCCL may never notice that the server is gone
                    await asyncio.to_thread(self._abort)
                raise

        return self._background.start(call_or_abort())


# MERGED: Sends the live weights over NCCL. There is no copy, so a server gets them only while training waits.

BUCKET_BYTES = 2**28  # of gathered tensors in one request, unless one tensor is larger
SECONDS_FOR_OTHERS = 2  # that a paused server waits, so that one gather serves all


@dataclass
class _Order:
    """A paused server's, for one version."""

    link: NcclConnection
    version: int
    since: float = field(default_factory=time.monotonic)
    sent: Future[None] = field(default_factory=Future)


class WeightBroadcaster:
    def __init__(
        self, weights: ParallelModel[Policy], source: ModelConfig, background: BackgroundLoop
    ) -> None:
        self._weights, self._source, self._background = weights, source, background
        self._links: dict[VllmClient, NcclConnection] = {}
        self._arriving: SimpleQueue[_Order] = SimpleQueue()  # from the background's thread
        self._orders: list[_Order] = []

    def version(self, number: int, logprobs: list[float]) -> WeightUpdate:
        return WeightUpdate(number, logprobs, send=partial(self._order, number))

    def serve(self, version: int, servers_behind: int) -> None:
        """Collective. Fills the orders that have come. The live weights must be those of `version`."""
        orders = _each(self._due(version, servers_behind), NcclConnection.join)
        if not self._weights.ranks.sum(torch.tensor([len(orders)])).item():
            return
        # To the end, even with no server left: every gather needs every rank.
        for number, bucket in enumerate(_buckets(stream_weights(self._weights, self._source))):
            if not number:
                orders = _each(orders, NcclConnection.start)
            orders = _each(orders, partial(NcclConnection.send, tensors=bucket))
        for order in _each(orders, NcclConnection.finish):
            order.sent.set_result(None)

    def close(self) -> None:
        for link in self._links.values():
            link.close()

    async def _order(self, version: int, server: VllmClient) -> None:
        if server not in self._links:
            self._links[server] = NcclConnection(server, self._background, self._weights.ranks.device)
        order = _Order(self._links[server], version)
        order.sent.set_running_or_notify_cancel()  # so that only the main thread ends it
        self._arriving.put(order)
        await asyncio.wrap_future(order.sent)

    def _due(self, version: int, servers_behind: int) -> list[_Order]:
        while not self._arriving.empty():
            self._orders.append(self._arriving.get())
        for order in self._orders:
            if order.version != version:
                order.sent.set_exception(
                    ServerUnavailable("training has moved on from the weights that it lost")
                )
        self._orders = orders = [order for order in self._orders if order.version == version]
        if (
            orders
            and len(orders) < servers_behind
            and time.monotonic() < orders[0].since + SECONDS_FOR_OTHERS
        ):
            return []
        self._orders = []
        return orders


def _each(orders: list[_Order], step: Callable[[NcclConnection], None]) -> list[_Order]:
    """Those that go on. For the others, their updaters try again or stop the run."""
    for order in orders:
        try:
            step(order.link)
        except (ServerUnavailable, UserError) as error:
            order.link.close()
            order.sent.set_exception(error)
    return [order for order in orders if not order.sent.done()]


def _buckets(stream: NamedTensors) -> Iterator[dict[str, Tensor]]:
    """Each is emptied when the next is asked for."""
    bucket: dict[str, Tensor] = {}
    size = 0
    for name, tensor in stream:
        if bucket and size + tensor.nbytes > BUCKET_BYTES:
            yield bucket
            bucket.clear()
            size = 0
        bucket[name] = tensor
        size += tensor.nbytes
    if bucket:
        yield bucket
