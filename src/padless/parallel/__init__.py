"""The processes of a run: their devices, collectives and failures. `model/fsdp.py` shards over them."""
