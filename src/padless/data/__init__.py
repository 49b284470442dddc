"""Datasets: from files, the Hub and built-in tasks to batches of tokenised examples.

files, arrow, builtin_tasks     open a source, and yield its rows
columns, dialogues              read a row of any layout as a dialogue
tokenise, examples              tokenise the dialogues once, and cache them on disk
load, held_out                  load each source, hold rows out, and combine the sources
samplers                        choose each step's examples
"""
