# Sharded by FSDP2 inside each machine, and replicated across machines.
name: hsdp
