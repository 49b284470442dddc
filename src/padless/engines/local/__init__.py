"""The engine that generates in the training process, with continuous batching and a paged KV cache.

`engine.py` samples tokens from the logits of a `Decoder`, the object that runs the model step by step.
`select_decoder.py` picks one at start-up. In `fast_decoder.py`, the `scheduler` admits requests, the
`block_manager` gives them blocks of the `kv_cache`, and `prefill` and `paged_attention` read and write those
blocks.
"""
