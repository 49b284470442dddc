"""Finding out whether every rank has raised an error, or only some of them."""

import itertools
import os
import time
from contextlib import suppress

import torch.distributed as dist

from padless.parallel.ranks import Ranks

SECONDS_TO_MEET = 5  # how long a rank that has failed waits for the others to fail too
_failure_numbers = itertools.count()


def failed_on_all_ranks(ranks: Ranks, error: Exception) -> bool:
    """Return whether every rank has raised an error, in which case they can use collectives again.

    The ranks count themselves in torch's key-value store, because a rank that has not failed would never
    join a collective. The answer for an error is remembered, so it never changes.
    """
    if ranks.size == 1:
        return True
    if (known := find_failure(ranks, error)) is not None:
        return known
    store, key = default_store(), store_key(f"failure {next(_failure_numbers)}")
    deadline, num_failed = time.monotonic() + SECONDS_TO_MEET, 0
    with suppress(dist.DistError):
        num_failed = store.add(key, 1)
        while num_failed < ranks.size and time.monotonic() < deadline:
            time.sleep(0.02)
            num_failed = store.add(key, 0)
    ranks.failures.append((error, num_failed == ranks.size))
    return num_failed == ranks.size


def find_failure(ranks: Ranks, error: BaseException) -> bool | None:
    """Return `failed_on_all_ranks`'s earlier answer for `error` or its `__cause__`, or None if not asked."""
    for failure, on_all_ranks in ranks.failures:
        if failure is error or failure is error.__cause__:
            return on_all_ranks
    return None


def default_store() -> dist.Store:
    """Return the key-value store through which the ranks found each other."""
    return dist.distributed_c10d._get_default_store()


def store_key(name: str) -> str:
    """Prefix a key of torchrun's store with the restart count, since the store outlives a restart."""
    return f"padless/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}/{name}"
