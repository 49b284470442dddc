"""Helpers that build dialogues and decode the prompts and targets of tokenised sequences."""

from itertools import groupby

import numpy as np

from padless.chat.tokenizer import ChatTokenizer
from tests.tiny import tiny_tokenizer


def turns(*contents):
    """Return messages that alternate between the user and the assistant."""
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(contents)]


def chat_with(template, tokenizer=None, **kwargs):
    tokenizer = tokenizer or tiny_tokenizer()
    return ChatTokenizer(tokenizer, template, kwargs, {tokenizer.eos_token_id})


def prompt_text(chat, sequence):
    return chat.decode(sequence.tokens[: sequence.prompt_length])


def targets(chat, sequence):
    """Return the text of each span of tokens that the loss covers."""
    mask = np.ones(len(sequence.response), bool) if sequence.loss_mask is None else sequence.loss_mask
    spans = groupby(zip(mask, sequence.response), key=lambda pair: pair[0])
    return [chat.decode([token for _, token in span]) for supervised, span in spans if supervised]
