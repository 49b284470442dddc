"""Datasets: from files, the Hub and built-in tasks to batches of tokenised examples.

files, arrow, builtin_tasks     open a source, and yield its rows
columns, dialogues              read a row of any layout as a dialogue
tokenise, examples, cache       tokenise the dialogues once, and store them on disk
load, held_out, mix             load each source, hold rows out, and combine the sources
samplers                        choose each step's examples
"""

from padless.data.examples import Examples
from padless.data.load import DataMix, LoadedData, load_data, load_mix
from padless.data.samplers import BatchSampler, MixSampler, make_sampler

__all__ = [
    "BatchSampler",
    "DataMix",
    "Examples",
    "LoadedData",
    "MixSampler",
    "load_data",
    "load_mix",
    "make_sampler",
]
