"""MERGED: write this module's docstring."""


def override_key(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")
