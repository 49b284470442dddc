"""The processes (ranks) of a run: their devices, collectives and failures. Sharding is in `model/fsdp.py`."""
