"""The processes of a run, and the collectives through which they communicate."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import timedelta
from itertools import pairwise
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from accelerate import Accelerator, InitProcessGroupKwargs
from numpy.typing import NDArray
from torch import Tensor

from padless.config import RunConfig
from padless.errors import UserError
from padless.parallel.device import prepare_gpu, wants_gpu

T = TypeVar("T")


class Stopped(BaseException):
    """Raised on all ranks together after a stop signal, at a point where no step is partly applied."""


class Ranks:
    """This process's rank, the world size and its device, with the collectives that padless uses.

    Creating it joins the process group, if the process was started by torchrun. Every rank must call a
    collective at the same point. In a single process, collectives do nothing.
    """

    def __init__(self) -> None:
        # padless's `distributed=` setting decides how to shard, so remove accelerate's FSDP variables. If
        # they stayed set, transformers would skip loading the weights on most ranks.
        for name in list(os.environ):
            if name.startswith(("FSDP_", "ACCELERATE_USE_FSDP")):
                del os.environ[name]
        gpu = wants_gpu()
        launched = int(os.environ.get("WORLD_SIZE", 1))
        if launched > 1 and "RANK" not in os.environ:
            raise UserError(f"WORLD_SIZE is {launched} but RANK is not set. Start the run with ./launch.sh.")
        # Host tensors travel over gloo, so that agreeing on a flag never waits for the GPU. The timeout
        # covers one rank tokenising or exporting while the others wait.
        backend = "cuda:nccl,cpu:gloo" if gpu else "gloo"
        joining = [InitProcessGroupKwargs(backend=backend, timeout=timedelta(hours=2))]
        self.accelerator = Accelerator(
            cpu=not gpu, mixed_precision="no", kwargs_handlers=joining if "LOCAL_RANK" in os.environ else None
        )
        self.device: torch.device = self.accelerator.device
        self.rank: int = self.accelerator.process_index
        self.size: int = self.accelerator.num_processes  # the world size
        if self.size != launched:
            raise UserError(f"{launched} processes were launched, but {self.size} joined. Use ./launch.sh.")
        if self.device.type == "cuda":
            # Without a launcher, Accelerate gives `cuda` with no index, which equals no tensor's device.
            if self.device.index is None:
                self.device = torch.device("cuda", torch.cuda.current_device())
            prepare_gpu(self.device)
        self.signal = 0  # the signal that asked this process to stop
        self._must_go_on: Callable[[], bool] = lambda: False
        self.left = False  # whether `leave` has closed the process group
        self.failures: list[tuple[BaseException, bool]] = []  # each error, and whether all ranks raised it

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def sum(self, tensor: Tensor) -> Tensor:
        """Sum a tensor over all ranks in place (an all-reduce), and return it."""
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor

    def gather(self, value: T) -> list[T]:
        """Return every rank's value, on every rank. Values are pickled."""
        values: list[Any] = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def gather_on_main(self, value: T) -> list[T]:
        """Return every rank's value on the main rank, and an empty list on the others."""
        values: list[Any] = [value] * self.size if self.is_main else []
        if self.size > 1:
            dist.gather_object(value, values or None)
        return values

    def gather_arrays(self, array: NDArray[Any]) -> list[NDArray[Any]]:
        """Return every rank's 1-D array, on every rank, without pickling. Their lengths may differ."""
        if self.size == 1:
            return [array]
        lengths = torch.zeros(self.size, dtype=torch.long)
        lengths[self.rank] = len(array)
        width = max(1, int(self.sum(lengths).max()))
        padded = torch.from_numpy(np.pad(array, (0, width - len(array))))
        rows = list(padded.new_empty(self.size, width))
        dist.all_gather(rows, padded)
        return [row[:length].numpy() for row, length in zip(rows, lengths.tolist())]

    def exchange(self, outgoing: list[dict[T, Tensor]]) -> list[dict[T, Tensor]]:
        """Send each other rank the tensors at its index. Return those that each sent here, on the CPU."""
        if self.size == 1:
            return outgoing
        described = self.gather([{key: (t.shape, t.dtype) for key, t in sent.items()} for sent in outgoing])
        incoming = [
            {key: torch.empty(shape, dtype=dtype) for key, (shape, dtype) in by_receiver[self.rank].items()}
            for by_receiver in described
        ]
        sends = [(rank, t.cpu().contiguous()) for rank, sent in enumerate(outgoing) for t in sent.values()]
        transfers = [dist.irecv(t, rank) for rank, received in enumerate(incoming) for t in received.values()]
        transfers += [dist.isend(tensor, rank) for rank, tensor in sends]
        for transfer in filter(None, transfers):
            transfer.wait()
        return incoming

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        """Raise on all ranks a `UserError` that the block raises on any, so that they can save a checkpoint.

        The block must have no collective of its own.
        """
        try:
            yield
        except UserError as error:
            self.gather(str(error))
            raise
        if messages := [message for message in self.gather("") if message]:
            raise UserError(messages[0])

    def share(self, items: list[T]) -> list[T]:
        """Return this rank's part of a list that all ranks have: every `size`-th item."""
        return items[self.rank :: self.size]

    def barrier(self) -> None:
        self.sum(torch.zeros(1))

    def leave(self) -> None:
        """Wait for all ranks, and then close the process group.

        Without the wait, one rank's exit could make torchrun kill the others while they still print.
        """
        if dist.is_initialized():
            # Not `self.barrier`: a gloo thread that frees a tensor while Python exits aborts the process.
            dist.barrier(dist.new_group(backend="gloo"))
            self.left = True
            dist.destroy_process_group()

    @contextmanager
    def deferring_stops(self, must_go_on: Callable[[], bool]) -> Iterator[None]:
        """Within this context, put off stop signals while `must_go_on()` is true.

        `must_go_on` must return the same on all ranks.
        """
        before, self._must_go_on = self._must_go_on, must_go_on
        try:
            yield
        finally:
            self._must_go_on = before

    def wants_to_stop(self) -> bool:
        """Return whether this rank has a pending stop signal. If so, call `stop_if_asked` next."""
        return bool(self.signal) and not self._must_go_on()

    def stop_if_asked(self) -> None:
        """Raise `Stopped` on all ranks if any rank has received a stop signal. All must call this."""
        if not self._must_go_on() and self.sum(torch.tensor([self.signal])).item():
            raise Stopped


def resolve_shard_size(cfg: RunConfig, ranks: Ranks) -> RunConfig:
    """Return the config with `distributed.shard_size` filled in and validated, if it uses HSDP.

    That is the number of neighbouring ranks that shard one replica: by default, the ranks of one machine.
    Every rank must call this.
    """
    if cfg.distributed.name != "hsdp":
        return cfg
    count, size = cfg.assume.ranks or ranks.size, cfg.distributed.shard_size
    if not size and count != ranks.size:
        raise UserError(
            f"assume.ranks={count} does not say how many ranks a machine has. Set distributed.shard_size."
        )
    size = size or _count_ranks_per_machine(ranks.gather(ranks.accelerator.local_process_index))
    if count % size:
        raise UserError(f"distributed.shard_size={size} must divide the number of ranks, which is {count}.")
    return replace(cfg, distributed=replace(cfg.distributed, shard_size=size))


def _count_ranks_per_machine(local_ranks: list[int]) -> int:
    starts = [rank for rank, local in enumerate(local_ranks) if local == 0 or rank == 0]
    sizes = [end - start for start, end in pairwise([*starts, len(local_ranks)])]
    if min(sizes) != max(sizes):
        raise UserError(
            f"distributed=hsdp needs the same number of ranks on every machine, but they have "
            f"{min(sizes)} to {max(sizes)}. Give each machine the same --nproc, or use distributed=fsdp."
        )
    return sizes[0]
