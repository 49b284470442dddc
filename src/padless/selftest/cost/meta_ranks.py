"""One rank of a run on the meta device, whose peers do not exist."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any, TypeVar
from unittest.mock import patch

import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup
from torch.distributed.tensor import debug

from padless.parallel import fsdp
from padless.parallel.ranks import Ranks
from padless.selftest.cost.streams import MetaDeviceModule

T = TypeVar("T")


class MetaRanks(Ranks):
    """Sums of device tensors are real collectives, and are counted. Nothing on the host is exchanged."""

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
        """The other ranks' lengths are unknown. With no arrays at all, `Learner.score` returns zeros."""
        return [array] if self.size == 1 else []

    def leave(self) -> None:
        """`meta_ranks` closes the process group."""


class _Accelerator:
    """What Accelerate's FSDP2 path reads. A real `Accelerator` shares its state with the whole process."""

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
    """Rank `rank` of `size`. Build the model's weights and run them inside this block.

    More than one rank needs torch's default process group, so the process must not have one already.
    """
    if not 0 <= rank < size:
        raise ValueError(f"There is no rank {rank} among {size}.")
    with ExitStack() as undo:
        if size > 1:
            undo.enter_context(_fake_process_group(rank, size))
            undo.enter_context(_fsdp_on_meta())
        yield MetaRanks(rank, size)


@contextmanager
def _fake_process_group(rank: int, size: int) -> Iterator[None]:
    if dist.is_initialized():
        raise RuntimeError("Several ranks cannot be modelled in a process that already has a process group.")
    from torch.testing._internal.distributed.fake_pg import FakeStore  # importing registers the backend

    with patch("sys.excepthook"):  # the group wraps it, and never unwraps it
        dist.init_process_group("fake", rank=rank, world_size=size, store=FakeStore())
    try:
        yield
    finally:
        dist.destroy_process_group()
        # Both hold meshes, which would bring this rank's number and groups to the next.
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
