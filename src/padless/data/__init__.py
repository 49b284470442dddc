"""Datasets: from files, the Hub and built-in toy data to batches of tokenised examples.

files, arrow, builtin_tasks     open a dataset, and yield its rows
documents                       read a .txt file in blocks, and cut long text into examples
columns, dialogues              read a row of any layout as a dialogue
images                          read a row's images, and put them into its dialogue
tokenise, examples              tokenise the dialogues once, and cache them on disk
load, held_out                  load each dataset, hold rows out, and combine the datasets
loader                          read only as much of the datasets as the run needs
samplers                        choose each step's examples
"""
