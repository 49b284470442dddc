"""vLLM's protocol for weights over NCCL, with one server. The main thread of the main rank speaks it."""

import asyncio
import base64
import concurrent.futures
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future
from contextlib import suppress
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from padless.errors import first_line
from padless.rollout.background import Background
from padless.rollout.vllm.nccl import open_group
from padless.rollout.vllm.server import Refused, Server, Unavailable

# For one request. The other ranks may be waiting in a gather, which torch gives ten minutes.
MAX_SECONDS = 180
# What a server says that has restarted since the group was made, or since the update began.
_FORGOTTEN = ("transfer not initialized", "must be called before", "without a matching")


class Link:
    """Each server has a group of its own, so that one's death leaves no other waiting in a broadcast."""

    def __init__(self, server: Server, background: Background, device: torch.device) -> None:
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
            raise Unavailable(f"NCCL failed: {first_line(error)}") from None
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
        except Refused as error:
            if "already active" not in error.reason:
                raise
            with suppress(Refused):  # it ends an update that broke off, even where it refuses the weights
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
            if isinstance(problem := answer.exception(), Unavailable | None):
                cause = f"{problem}; " if problem else ""
                raise Unavailable(f"{cause}NCCL failed: {first_line(error)}") from None
        answer.result()

    def _ask(self, route: str, body: Any = None, method: str = "POST") -> Future[Any]:
        async def call() -> Any:
            try:
                async with asyncio.timeout(self._seconds):
                    return await self._server.call(method, route, body)
            except TimeoutError:
                raise Unavailable(f"it did not answer {route}") from None
            except Refused as error:
                if any(words in error.reason for words in _FORGOTTEN):
                    raise Unavailable("it restarted while it was sent the weights") from None
                raise

        async def call_or_abort() -> Any:
            try:
                return await call()
            except Exception:
                if body:  # so it has collectives, in which NCCL may never notice that the server is gone
                    await asyncio.to_thread(self._abort)
                raise

        return self._background.start(call_or_abort())
