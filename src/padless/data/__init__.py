"""Datasets: from files, the Hub and built-in toy data to batches of tokenised examples.

files, arrow, builtin_tasks     open a dataset, and yield its rows
columns, dialogues              read a row of any layout as a dialogue
tokenise, examples              tokenise the dialogues once, and cache them on disk
load, held_out                  load each dataset, hold rows out, and combine the datasets
samplers                        choose each step's examples
"""
