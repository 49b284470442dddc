"""Counts the GPU work of code that runs on torch's meta device, and models its time on an H100."""

from padless.selftest.cost.counter import WorkCounter
from padless.selftest.cost.distributed import meta_ranks
from padless.selftest.cost.inductor import CountingBackend
from padless.selftest.cost.timing import H100, Cost, Hardware, WorkTotal, slowest_rank_seconds

__all__ = [
    "H100",
    "Cost",
    "CountingBackend",
    "Hardware",
    "WorkCounter",
    "WorkTotal",
    "meta_ranks",
    "slowest_rank_seconds",
]
