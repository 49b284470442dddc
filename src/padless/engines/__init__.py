"""Inference engines, which turn prompt token ids into sampled token ids and their log-probs.

`local/` decodes in the training process, and `vllm/` on vLLM servers. `interface.py` has what both implement.
"""
