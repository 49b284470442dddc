"""MERGED: write this module's docstring."""

import itertools
import os
import time
from contextlib import suppress

import torch.distributed as dist

from padless.errors import ON_ALL_RANKS
from padless.parallel.ranks import Ranks

_ATTEMPT = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")  # the launcher's store outlives a restart
_FAILURES = itertools.count()
SECONDS_TO_MEET = 5


def failed_on_all_ranks(ranks: Ranks, error: Exception) -> bool:
    """If so, they are in step again and can use collectives. The answer for an error never changes."""
    if ranks.size > 1 and ON_ALL_RANKS not in vars(error):
        store, key = (
            dist.distributed_c10d._get_default_store(),
            f"padless/{_ATTEMPT}/failure {next(_FAILURES)}",
        )
        deadline, failed = time.monotonic() + SECONDS_TO_MEET, 0
        with suppress(dist.DistError):
            failed = store.add(key, 1)
            while failed < ranks.size and time.monotonic() < deadline:
                time.sleep(0.02)
                failed = store.add(key, 0)
        vars(error)[ON_ALL_RANKS] = failed == ranks.size
    return vars(error).get(ON_ALL_RANKS, True)
