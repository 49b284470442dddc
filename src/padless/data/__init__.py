"""From files to batches of examples.

sources (files, tables, hub, cities) -> columns -> dialogues -> pieces -> store -> samplers
"""

from padless.data.chat import Chat, load_chat
from padless.data.load import Data, load_data
from padless.data.samplers import Sampler, make_sampler
from padless.data.store import Examples

__all__ = ["Chat", "Data", "Examples", "Sampler", "load_chat", "load_data", "make_sampler"]
