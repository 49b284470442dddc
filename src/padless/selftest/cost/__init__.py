"""A cost model: counts the GPU work of code that runs on torch's meta device, and estimates its H100 time.

It needs no GPU. `benchmarks/gpu_cost.py` uses it to detect slowdowns, and the self-test compares its estimate
with a real GPU.
"""
