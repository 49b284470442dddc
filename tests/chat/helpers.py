"""Short ways to write dialogues and to read sequences."""

from itertools import groupby

import numpy as np

from padless.chat import ChatTokenizer
from tests.tiny import tiny_tokenizer


def turns(*contents):
    """Messages of the user and the assistant by turns."""
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(contents)]


def chat_with(template, tokenizer=None, **kwargs):
    tokenizer = tokenizer or tiny_tokenizer()
    return ChatTokenizer(tokenizer, template, kwargs, {tokenizer.eos_token_id})


def prompt_text(chat, sequence):
    return chat.decode(sequence.tokens[: sequence.prompt_length])


def targets(chat, sequence):
    """The text of each supervised stretch."""
    mask = np.ones(len(sequence.response), bool) if sequence.loss_mask is None else sequence.loss_mask
    stretches = groupby(zip(mask, sequence.response), key=lambda pair: pair[0])
    return [chat.decode([token for _, token in stretch]) for supervised, stretch in stretches if supervised]
