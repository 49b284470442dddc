# Shard the weights, gradients and optimizer state over all ranks with FSDP2.
name: fsdp
