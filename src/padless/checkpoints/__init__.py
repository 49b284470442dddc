"""Writing, checking, reading and exporting checkpoints."""
