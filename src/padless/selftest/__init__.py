"""`padless selftest`: this machine's device against the oracle, offline and on random weights."""
