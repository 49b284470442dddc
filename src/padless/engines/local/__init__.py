"""The engine that generates in the training process, with continuous batching and a paged KV cache.

`engine.py` queues requests for a `Decoder`, the object that runs the model and samples tokens step by step.
`select_decoder.py` picks one at start-up. In `fast_decoder.py`, the `scheduler` admits requests, the
`block_manager` gives them blocks of the `kv_cache`, `prefill` and `paged_attention` read and write those
blocks, and `sampling` picks the tokens. `images` gives both decoders the images in a prompt.
"""
