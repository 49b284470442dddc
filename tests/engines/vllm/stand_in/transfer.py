"""vLLM's routes for weights over NCCL, with its checks in its order, and gloo in NCCL's place."""

import asyncio
import base64
import copy
import os
import secrets
import tempfile
import time
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

ID_BYTES = 128
INIT_KEYS = {"nccl_unique_id_b64", "rank_offset", "world_size", "packed"}


def store_of(unique_id):
    return Path(tempfile.gettempdir(), f"padless_group_{unique_id[:8].hex()}")


def gloo_group(unique_id, rank, size):
    """Return a gloo group once all its members have joined."""
    options = dist.ProcessGroupGloo._Options()
    options._devices = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
    options._timeout = timedelta(seconds=60)
    return dist.ProcessGroupGloo(dist.FileStore(str(store_of(unique_id)), size), rank, size, options)


class NcclOverGloo:
    """Replaces `ProcessGroupNCCL`. Like NCCL on one machine, it never notices that a peer is gone."""

    class Options:
        _timeout = timedelta(minutes=10)

    def __init__(self, store, rank, size, options):
        assert os.environ.get("TORCH_NCCL_BLOCKING_WAIT") == "1", "torch's watchdog would end the process"
        self.store, self.rank, self.size, self.seconds = store, rank, size, options._timeout.total_seconds()
        self.unique_id, self.aborted, self.timed_out = secrets.token_bytes(ID_BYTES), False, False

    def eager_connect_single_device(self, device):
        self.store.set("0", self.unique_id)
        # Gloo's own wait for the others would abort the process if it ended while Python exits.
        while not store_of(self.unique_id).exists():
            if self.aborted:
                raise dist.DistBackendError("NCCL communicator was aborted on rank 0.")
            time.sleep(0.01)
        self._gloo = gloo_group(self.unique_id, self.rank, self.size)

    def allreduce(self, tensors):
        return self._launch("allreduce", tensors)

    def broadcast(self, tensors, options):
        return self._launch("broadcast", tensors, options)

    def abort(self):
        self.aborted = True

    def _launch(self, collective, *arguments):
        if self.aborted:
            raise dist.DistBackendError("NCCL communicator was aborted on rank 0.")
        return Work(self, getattr(self._gloo, collective)(*arguments).get_future())


class Work:
    def __init__(self, group, future):
        self.group, self.future = group, future

    def wait(self):
        deadline = time.monotonic() + self.group.seconds
        while not self.group.aborted:
            if self.future.done():
                with suppress(RuntimeError):
                    return self.future.wait()
            if time.monotonic() > deadline:
                self.group.timed_out = True
                raise dist.DistBackendError("Watchdog caught collective operation timeout")
            time.sleep(0.001)


class TransferRoutes:
    """An exception is a 500. `data_parallel_size` workers join, and the last one's tensors are loaded."""

    def __init__(self, server):
        self.server = server

    def table(self):
        return {
            "POST /init_weight_transfer_engine": self.init,
            "POST /start_weight_update": self.start,
            "POST /update_weights": self.update,
            "POST /finish_weight_update": self.finish,
        }

    async def init(self, request, body):
        engine, info = await self._engine(request, "init"), body["init_info"]
        if unknown := info.keys() - INIT_KEYS or info.get("packed"):
            raise ValueError(f"Invalid init_info for the stand-in: {unknown}")
        if len(unique_id := base64.b64decode(info["nccl_unique_id_b64"], validate=True)) != ID_BYTES:
            raise ValueError(f"nccl_unique_id_b64 must decode to {ID_BYTES} bytes")
        ranks, size = (
            [info["rank_offset"] + n for n in range(self.server.data_parallel_size)],
            info["world_size"],
        )
        if ranks[-1] >= size:
            raise ValueError(f"rank {ranks[-1]} out of range for world_size {size}")
        engine.group = None
        group = await asyncio.gather(
            *(asyncio.to_thread(gloo_group, unique_id, rank, size) for rank in ranks)
        )
        await _finished([worker.allreduce([torch.zeros(1)]) for worker in group])
        engine.group = group
        return {"message": "Weight transfer initialized"}

    async def start(self, request, body):
        engine = await self._engine(request, "start")
        if engine.update is not None:
            raise RuntimeError("start_weight_update called while a weight update is already active.")
        engine.update = {}
        return {"message": "Weight update started"}

    async def update(self, request, body):
        engine, info = await self._engine(request), body["update_info"]
        if engine.update is None:
            raise RuntimeError("start_weight_update must be called before update_weights.")
        try:
            if engine.group is None:
                raise RuntimeError("NCCL weight transfer not initialized. Call init_transfer_engine() first.")
            for name, dtype, shape in list(
                zip(info["names"], info["dtype_names"], info["shapes"], strict=True)
            ):
                await self._engine(request, name)
                tensors = [torch.empty(shape, dtype=getattr(torch, dtype)) for _ in engine.group]
                await _finished([worker.broadcast(each, 0) for worker, each in zip(engine.group, tensors)])
                engine.update[name] = tensors[-1]
        except Exception:
            engine.update = None
            raise
        return {"message": "Weights updated"}

    async def finish(self, request, body):
        engine = await self._engine(request, "finish")
        if (tensors := engine.update) is None:
            raise RuntimeError("finish_weight_update called without a matching start_weight_update.")
        engine.update, model = None, copy.deepcopy(engine.model)
        if missing := dict(model.named_parameters()).keys() - tensors.keys():
            raise RuntimeError(f"direct reload: the update lacks {sorted(missing)}")
        if not self.server.ignores_reloads:
            for name, tensor in tensors.items():
                model.get_parameter(name).data.copy_(tensor)
            engine.model = model
        return {"message": "Weight update finished"}

    async def _engine(self, request, moment=None):
        if moment and await self.server.misbehave(request, self.server.before_transfer, moment):
            raise RuntimeError("The test asked for this error.")
        if not self.server.weight_transfer:
            raise RuntimeError(
                "Call to collective_rpc method failed: Weight transfer not configured. "
                "Please set weight_transfer_config to enable weight transfer."
            )
        return self.server.engine


async def _finished(works):
    await asyncio.to_thread(lambda: [work.wait() for work in works])
