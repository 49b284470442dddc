"""How a batch is divided among ranks and microbatches, and where each token sits in the model's inputs.

`plan.py` is the entry point, and `inputs.py` turns each planned microbatch into tensors. Only `inputs.py`
imports torch. These terms recur:

- A *pass* is one call of the model on one microbatch: forward only, or forward and backward.
- A *packed row* is a model input that holds several sequences end to end, without padding.
- A *sample* is one row of a `Batch`: one sequence, or one multi-turn episode, which may have several.
- A *unit* is the sequences whose loss is computed together: one sample, or one preference pair.
- A *prefix microbatch* computes leading tokens that later microbatches attend to. Their keys and values are
  kept meanwhile in the *prefix cache*, which is unrelated to vLLM's prefix caching. In an update a prefix
  microbatch runs twice: forward only before those microbatches, then forward and backward after them.
- A *dummy microbatch* is a few pad tokens. Under FSDP, a rank without work runs one to join the collectives
  of the other ranks.
"""
