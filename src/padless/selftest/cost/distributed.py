"""Simulates one rank of a distributed run on the meta device. Its collectives communicate nothing.

Stand-ins for CUDA's streams and events record FSDP's waits in the active `WorkCounter`.
"""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import count
from types import SimpleNamespace
from typing import Any, TypeVar
from unittest.mock import patch

import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup
from torch.distributed.tensor import debug

from padless.model import fsdp
from padless.parallel.ranks import Ranks
from padless.selftest.cost.counter import active_counter
from padless.selftest.cost.timing import DEFAULT_STREAM, Record, Sync, TraceEntry, Wait

T = TypeVar("T")
_stream_ids = count(DEFAULT_STREAM + 1)


def _record(entry: TraceEntry, stream: "MetaStream | None") -> None:
    if counter := active_counter():
        counter.add(entry, stream.id if stream else None)


class MetaEvent:
    """A stand-in for `torch.cuda.Event`."""

    def record(self, stream: "MetaStream | None" = None) -> None:
        _record(Record(self), stream)

    def wait(self, stream: "MetaStream | None" = None) -> None:
        _record(Wait(self), stream)

    def synchronize(self) -> None:
        idle = MetaStream()
        self.wait(idle)
        _record(Sync(), idle)


class MetaStream:
    """A stand-in for `torch.cuda.Stream`."""

    def __init__(self, priority: int = 0, id: int | None = None) -> None:
        self.id = next(_stream_ids) if id is None else id

    def record_event(self) -> MetaEvent:
        event = MetaEvent()
        event.record(self)
        return event

    def wait_event(self, event: MetaEvent) -> None:
        event.wait(self)

    def wait_stream(self, stream: "MetaStream") -> None:
        self.wait_event(stream.record_event())


class MetaDeviceModule:
    """The part of `torch.cuda` that FSDP uses. For the meta device, FSDP looks it up as `torch.meta`."""

    Stream, Event = MetaStream, MetaEvent

    def is_available(self) -> bool:
        return True

    def device_count(self) -> int:
        return 1

    def current_device(self) -> int:
        return 0

    def current_stream(self) -> MetaStream:
        counter = active_counter()
        return MetaStream(id=counter.stream if counter else DEFAULT_STREAM)

    @contextmanager
    def stream(self, stream: MetaStream) -> Iterator[None]:
        if (counter := active_counter()) is None:
            yield
            return
        before, counter.stream = counter.stream, stream.id
        try:
            yield
        finally:
            counter.stream = before


class MetaRanks(Ranks):
    """A `Ranks` for one simulated rank, whose peers do not exist.

    GPU collectives are only counted, and gathering a Python object repeats this rank's value.
    """

    def __init__(self, rank: int, size: int) -> None:
        self.device, self.rank, self.size = torch.device("meta"), rank, size
        self.accelerator = _Accelerator(self.device)
        self.signal, self.left = 0, False
        self._must_go_on = lambda: False

    def gather(self, value: T) -> list[T]:
        return [value] * self.size

    def gather_on_main(self, value: T) -> list[T]:
        return self.gather(value) if self.is_main else []

    def gather_arrays(self, array: NDArray[Any]) -> list[NDArray[Any]]:
        """Stand in for an all-gather of arrays: return `[array]` with one rank, and else an empty list.

        The lengths of other ranks' arrays cannot be simulated. So with several ranks, scoring a batch gives
        zeros.
        """
        return [array] if self.size == 1 else []

    def leave(self) -> None:
        """Do nothing. A real rank destroys its process group here, but the simulation's owner does that."""


class _Accelerator:
    """A minimal stand-in for `Accelerator`, with the attributes that Accelerate's FSDP2 code reads.

    A real one would set process-wide state.
    """

    mixed_precision, is_main_process = "no", False

    def __init__(self, device: torch.device) -> None:
        self.device, self.state = device, SimpleNamespace()

    @property
    def torch_device_mesh(self) -> Any:
        return self.state.device_mesh

    @property
    def parallelism_config(self) -> Any:
        return self.state.parallelism_config


@contextmanager
def meta_ranks(rank: int = 0, size: int = 1) -> Iterator[Ranks]:
    """Simulate rank `rank` in a world of `size` ranks. Build the model and run it inside this block.

    Several ranks need torch's default process group, so the process must not have one already.
    """
    if not 0 <= rank < size:
        raise ValueError(f"rank={rank} is out of range for a world size of {size}.")
    with ExitStack() as undo:
        if size > 1:
            undo.enter_context(_fake_process_group(rank, size))
            undo.enter_context(_fsdp_on_meta())
        yield MetaRanks(rank, size)


@contextmanager
def _fake_process_group(rank: int, size: int) -> Iterator[None]:
    if dist.is_initialized():
        raise RuntimeError(
            "Cannot simulate several ranks in a process that has already initialised torch.distributed."
        )
    from torch.testing._internal.distributed.fake_pg import FakeStore  # importing registers the backend

    with patch("sys.excepthook"):  # the group wraps it, and never unwraps it
        dist.init_process_group("fake", rank=rank, world_size=size, store=FakeStore())
    try:
        yield
    finally:
        dist.destroy_process_group()
        # Both caches hold device meshes, which would leak this rank's groups into the next simulated rank.
        fsdp._mesh.cache_clear()
        debug._clear_sharding_prop_cache()


@contextmanager
def _fsdp_on_meta() -> Iterator[None]:
    module = MetaDeviceModule()
    with (
        patch.object(torch, "meta", module, create=True),
        patch.object(torch.accelerator, "current_stream", module.current_stream),
        patch.object(FSDPParamGroup, "_validate_no_meta_params", lambda _: None),
        patch.dict(os.environ),  # Accelerate's plugin writes to it
    ):
        yield
