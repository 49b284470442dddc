"""Tokenises the replies in an RL dataset as SFT would, for a recipe to train on beside its samples."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import chain

import numpy as np

from padless.batch import Batch, Example, Sequence
from padless.chat.fields import format_names, is_null
from padless.chat.loss_mask import LossMaskSplitter
from padless.chat.messages import UnusableRow, is_blank, normalise_weight, parse_messages_strict, to_messages
from padless.chat.tokenizer import ChatTokenizer
from padless.chat.transcript import restore_dialogue
from padless.config.sources import DataSource
from padless.data.tokenise import encode_spans
from padless.errors import UserError
from padless.terminal import printable


class ReplyTokeniser:
    """Appends a column's reply to the prompts of `reads="prompts"`. `say` prints why a row was left out."""

    def __init__(
        self, sources: dict[str, DataSource], chat: ChatTokenizer, max_length: int, say: Callable[[str], None]
    ) -> None:
        self._sources, self._chat, self._max_length, self._say = sources, chat, max_length, say
        self._splitters = {name: LossMaskSplitter(s.data, chat, "replies") for name, s in sources.items()}
        self._reasons_shown: set[str] = set()

    def batch(self, examples: Iterable[Example], column: str) -> Batch:
        """Return a batch of the examples that have a usable reply in `column`."""
        groups: list[list[Sequence]] = []
        for example in examples:
            try:
                groups.append(self._tokenise(example, column))
            except UnusableRow as reason:
                groups.append([])
                if str(reason) not in self._reasons_shown:
                    self._reasons_shown.add(str(reason))
                    self._say(f"Rows {reason} are left out of the loss on the column {column}.")
            except UserError as error:
                where = f" of {example.source}" if example.source else ""
                raise UserError(
                    f"Cannot train on {column} in example {example.index}{where}. {error}"
                ) from error
        return Batch.of(groups)

    def _tokenise(self, example: Example, column: str) -> list[Sequence]:
        if self._sources[example.source].env.active:
            raise UserError("Its prompt is written by an environment, so no reply in the data follows it.")
        if column not in example.row:
            others = printable(format_names(example.row))
            raise UserError(f"The row has no such column. Beside the prompt, it has: {others}.")
        value = None if is_null(example.row[column]) else example.row[column]
        if isinstance(value, str):
            value = parse_messages_strict(value, column) or value
        reply = list(map(normalise_weight, to_messages(value, "assistant", column)))
        if is_blank(reply):
            raise UnusableRow("with no reply")
        texts = self._splitters[example.source].split(replace(restore_dialogue(example), replies=[reply]))
        encoded = encode_spans([(spans, self._chat.anchor) for spans in texts], self._chat, self._chat.encode)
        sequences = list(map(_join_spans, encoded))
        prompt = example.sequences[0].tokens
        if not np.array_equal(sequences[0].tokens[: len(prompt)], prompt):
            raise UserError("Its `sequences` and its `prompt` disagree. Did the recipe edit only one?")
        if max(len(sequence.tokens) for sequence in sequences) > self._max_length:
            raise UnusableRow(f"over the max_length of {self._max_length:,} tokens")
        return sequences


def _join_spans(spans: list[list[int]]) -> Sequence:
    """Join [context, reply, context, reply, ...]. The text was not sampled, so its temperature is 1."""
    mask = np.repeat(np.arange(len(spans)) % 2 == 1, list(map(len, spans)))[len(spans[0]) :]
    tokens = np.fromiter(chain(*spans), np.int64)
    return Sequence(tokens, len(spans[0]), None if mask.all() else mask, temperature=1.0)
