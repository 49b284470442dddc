"""The engine that generates in the training process, with continuous batching and a paged KV cache.

`engine.py` samples from a decoder, which `select_decoder.py` picks at start-up. In `fast_decoder.py`, the
`scheduler` admits requests, the `block_manager` gives them blocks of the `kv_cache`, and `prefill` and
`paged_attention` read and write those blocks.
"""
