# Shard with FSDP2 inside each machine, and replicate across machines.
name: hsdp
