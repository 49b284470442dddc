"""How a batch is divided among ranks and microbatches, and where each token sits in the model's inputs.

`plan.py` is the entry point, and `inputs.py` turns each planned microbatch into tensors. Only `inputs.py`
imports torch. Three words recur:

- A *unit* is the sequences whose loss must be computed together: one row of a batch, or one pair of rows.
- A *prefix microbatch* computes tokens that later microbatches attend to through the prefix cache. In an
  update it runs twice: forward only before its consumers, then forward and backward after them.
- A *dummy microbatch* has no sequences. A rank runs one to join the collectives of a busier rank under FSDP.
"""
