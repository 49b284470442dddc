"""A cost model: estimates the H100 time of code by running it on torch's meta device.

It counts kernel launches, memory traffic and FLOPs.

It needs no GPU. `benchmarks/gpu_cost.py` uses it to detect slowdowns, and the self-test compares its estimate
with a real GPU.
"""
