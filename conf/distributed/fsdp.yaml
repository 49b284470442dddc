# Weights, gradients and optimizer state sharded by FSDP2.
name: fsdp
