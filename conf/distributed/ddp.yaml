# Keep a full copy of the model on every rank, and all-reduce the gradients once per update.
name: ddp
