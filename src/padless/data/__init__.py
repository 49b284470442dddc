"""From files to batches of examples.

sources (files, tables, hub, tasks) -> columns -> dialogues -> pieces -> store -> mix -> samplers

An episode's messages become ids in `transcripts`.
"""

from padless.data.chat import Chat, load_chat
from padless.data.load import Data, load_data
from padless.data.mix import Mix, load_mix
from padless.data.mix_sampler import MixSampler
from padless.data.samplers import Sampler, make_sampler
from padless.data.store import Examples
from padless.data.transcript import Transcript
from padless.data.transcripts import Transcripts

__all__ = [
    "Chat",
    "Data",
    "Examples",
    "Mix",
    "MixSampler",
    "Sampler",
    "Transcript",
    "Transcripts",
    "load_chat",
    "load_data",
    "load_mix",
    "make_sampler",
]
