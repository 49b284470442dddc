"""A cost model: counts the GPU work of code that runs on torch's meta device, and estimates its H100 time.

It needs no GPU. `benchmarks/gpu_cost.py` uses it to detect slowdowns, and the self-test compares its estimate
with a real GPU.
"""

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
