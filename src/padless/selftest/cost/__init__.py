"""Counts the GPU work of code that runs on torch's meta device, and models its time on an H100."""

from padless.selftest.cost.backend import CountingBackend
from padless.selftest.cost.counter import Counter
from padless.selftest.cost.hardware import H100, Hardware
from padless.selftest.cost.meta_ranks import meta_ranks
from padless.selftest.cost.totals import Cost, Total, slowest_rank_seconds

__all__ = [
    "H100",
    "Cost",
    "Counter",
    "CountingBackend",
    "Hardware",
    "Total",
    "meta_ranks",
    "slowest_rank_seconds",
]
