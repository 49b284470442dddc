"""Datasets: from files, the Hub and built-in tasks to batches of tokenised examples.

files, arrow, builtin_tasks     open a source, and yield its rows
columns, dialogues              read a row of any layout as a dialogue
tokenise, examples, cache       tokenise the dialogues once, and store them on disk
load, held_out, mix             load each source, hold rows out, and combine the sources
samplers                        choose each step's examples
"""
