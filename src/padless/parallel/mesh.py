"""The device mesh of hybrid sharding (HSDP): each group of neighbouring ranks shards one model replica."""

from dataclasses import replace
from itertools import pairwise

from padless.config import RunConfig
from padless.errors import UserError
from padless.parallel.ranks import Ranks


def resolve_shard_size(cfg: RunConfig, ranks: Ranks) -> RunConfig:
    """Return the config with `distributed.shard_size` filled in and validated, under HSDP. Collective.

    The default is the number of ranks on one machine.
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
            f"distributed=hsdp needs machines of one size, and these have from {min(sizes)} to {max(sizes)} "
            "ranks. Give each the same --nproc, or use distributed=fsdp."
        )
    return sizes[0]
