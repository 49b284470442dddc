"""From files to batches of examples.

sources (files, tables, hub, tasks) -> columns -> dialogues -> pieces -> store -> mix -> samplers

An episode's messages become ids in `transcripts`.
"""

from padless.chat.tokenizer import ChatTokenizer, load_chat_tokenizer
from padless.chat.transcript import Transcript, TranscriptFactory
from padless.data.examples import Examples
from padless.data.load import LoadedData, load_data
from padless.data.mix import DataMix, load_mix
from padless.data.samplers import BatchSampler, MixSampler, make_sampler

__all__ = [
    "BatchSampler",
    "ChatTokenizer",
    "DataMix",
    "Examples",
    "LoadedData",
    "MixSampler",
    "Transcript",
    "TranscriptFactory",
    "load_chat_tokenizer",
    "load_data",
    "load_mix",
    "make_sampler",
]
