"""How a step is cut into microbatches, and where each token sits in their tensors."""
