"""Convolutions and recurrences, the stateful layers of hybrid models, over a trie."""
