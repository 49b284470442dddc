"""Sends the live weights over NCCL. There is no copy, so a server gets them only while training waits."""

import asyncio
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from queue import SimpleQueue

import torch
from torch import Tensor

from padless.config import ModelConfig
from padless.errors import UserError
from padless.model.scorers import Policy
from padless.model.streaming import Stream, stream_weights
from padless.model.weights import Weights
from padless.rollout.background import Background
from padless.rollout.vllm.link import Link
from padless.rollout.vllm.server import Server, Unavailable
from padless.rollout.vllm.versions import Version

BUCKET_BYTES = 2**28  # of gathered tensors in one request, unless one tensor is larger
SECONDS_FOR_OTHERS = 2  # that a paused server waits, so that one gather serves all


@dataclass
class _Order:
    """A paused server's, for one version."""

    link: Link
    version: int
    since: float = field(default_factory=time.monotonic)
    sent: Future[None] = field(default_factory=Future)


class Broadcaster:
    def __init__(self, weights: Weights[Policy], source: ModelConfig, background: Background) -> None:
        self._weights, self._source, self._background = weights, source, background
        self._links: dict[Server, Link] = {}
        self._arriving: SimpleQueue[_Order] = SimpleQueue()  # from the background's thread
        self._orders: list[_Order] = []

    def version(self, number: int, logprobs: list[float]) -> Version:
        return Version(number, logprobs, send=partial(self._order, number))

    def serve(self, version: int, servers_behind: int) -> None:
        """Collective. Fills the orders that have come. The live weights must be those of `version`."""
        orders = _each(self._due(version, servers_behind), Link.join)
        if not self._weights.ranks.sum(torch.tensor([len(orders)])).item():
            return
        # To the end, even with no server left: every gather needs every rank.
        for number, bucket in enumerate(_buckets(stream_weights(self._weights, self._source))):
            if not number:
                orders = _each(orders, Link.start)
            orders = _each(orders, partial(Link.send, tensors=bucket))
        for order in _each(orders, Link.finish):
            order.sent.set_result(None)

    def close(self) -> None:
        for link in self._links.values():
            link.close()

    async def _order(self, version: int, server: Server) -> None:
        if server not in self._links:
            self._links[server] = Link(server, self._background, self._weights.ranks.device)
        order = _Order(self._links[server], version)
        order.sent.set_running_or_notify_cancel()  # so that only the main thread ends it
        self._arriving.put(order)
        await asyncio.wrap_future(order.sent)

    def _due(self, version: int, servers_behind: int) -> list[_Order]:
        while not self._arriving.empty():
            self._orders.append(self._arriving.get())
        for order in self._orders:
            if order.version != version:
                order.sent.set_exception(Unavailable("training has moved on from the weights that it lost"))
        self._orders = orders = [order for order in self._orders if order.version == version]
        if (
            orders
            and len(orders) < servers_behind
            and time.monotonic() < orders[0].since + SECONDS_FOR_OTHERS
        ):
            return []
        self._orders = []
        return orders


def _each(orders: list[_Order], step: Callable[[Link], None]) -> list[_Order]:
    """Those that go on. For the others, their updaters try again or stop the run."""
    for order in orders:
        try:
            step(order.link)
        except (Unavailable, UserError) as error:
            order.link.close()
            order.sent.set_exception(error)
    return [order for order in orders if not order.sent.done()]


def _buckets(stream: Stream) -> Iterator[dict[str, Tensor]]:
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
