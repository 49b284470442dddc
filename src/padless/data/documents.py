"""Long raw text: read it in blocks, whatever its size, and cut its tokens into examples."""

import re
from collections.abc import Iterator
from typing import IO, Any

from padless.data.rows import NumberedRows, check_encoding

BLOCK_CHARACTERS = 16_000
# Text up to the last place where tokenizers cut anyway: before a space between words, or after a line break.
_UP_TO_LAST_BREAK = re.compile(r".*\S(?:(?= \S)|\n(?=\S))", re.DOTALL)


class TextBlock(dict[str, Any]):
    """A row that holds the next part of a document in its `text` column."""

    def __init__(self, text: str, is_last: bool) -> None:
        super().__init__(text=text)
        self.is_last = is_last


def read_blocks(file: IO[str]) -> Iterator[tuple[str, bool]]:
    """Yield a text in blocks, each with whether it is the last. A short rest, like an EOS, is not cut off."""
    text = file.read(BLOCK_CHARACTERS)
    while len(more := file.read(BLOCK_CHARACTERS)) == BLOCK_CHARACTERS:
        block = match[0] if (match := _UP_TO_LAST_BREAK.match(text)) else text
        yield block, False
        text = text[len(block) :] + more
    yield text + more, True


def read_document(file: IO[str]) -> NumberedRows:
    """Yield a `.txt` file's blocks as rows, with the numbers of their first lines. A blank file has none."""
    line, has_begun = 1, False
    for block, is_last in read_blocks(file):
        check_encoding(block, line)
        text = block if has_begun else block.removeprefix("\ufeff")
        if has_begun := has_begun or bool(text.strip()):
            yield line, TextBlock(text, is_last)
        line += block.count("\n")


class TextCutter:
    """Cuts one text's tokens into examples as they arrive, holding no more than one example's.

    Each example is `[context, targets]`. After the first, the context is the BOS, if the model has one, and
    the token before the first target. So every token is a target exactly once, and no EOS is added at a cut.
    """

    def __init__(self, bos: list[int], max_length: int) -> None:
        self._bos, self._max_length = bos, max_length
        self._tokens = list(bos)
        self._context_length = len(bos) or 1  # without a BOS, nothing predicts the first token
        self.length = len(bos)  # of the whole text so far

    def add(self, ids: list[int]) -> list[list[list[int]]]:
        """Take the text's next tokens, and return the examples that are full and are not the last."""
        self.length += len(ids)
        examples, start = [], 0
        while len(self._tokens) + len(ids) - start > self._max_length:
            end = start + self._max_length - len(self._tokens)
            self._tokens += ids[start:end]
            examples.append(self.last_example())
            self._tokens = [*self._bos, self._tokens[-1]][1 - self._max_length :]
            self._context_length, start = len(self._tokens), end
        self._tokens += ids[start:]
        return examples

    def last_example(self) -> list[list[int]]:
        return [self._tokens[: self._context_length], self._tokens[self._context_length :]]
