"""MERGED: write this module's docstring."""

PRINT_ONLY_FLAGS = {"--help", "-h", "--cfg", "-c", "--info", "-i", "--hydra-help"}  # Hydra's flags
