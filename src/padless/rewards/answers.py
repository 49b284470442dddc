"""Rewards that compare a completion with the row's `answer`."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from padless.batch import Completion, Example
from padless.errors import UserError
from padless.rewards.base import Abandoned, Stop, excerpt, missing_column
from padless.rewards.wrapper import Wrapper

# Kana and Han are written without spaces, so each character counts as a word.
_UNSPACED = re.compile("[\u3040-\u30ff\u3400-\u9fff]")
_NUMBER = re.compile(r"((?<!\w)-?\d+(?:[.,]\d+)*(?!\w))")


@dataclass(frozen=True)
class AnswerReward:
    """The best match with the answer, or with any of a list of answers."""

    name: str
    compare: Callable[[str, str], float]  # (reply, answer)
    needs_ending: bool = False  # a completion that was cut off scores 0
    wrapper: Wrapper = field(default_factory=Wrapper)

    def check(self, example: Example) -> None:
        self._answers(example)

    def __call__(self, completions: list[Completion], stop: Stop, steps_done: int = 0) -> list[float | None]:
        scores: list[float | None] = []
        for completion in completions:
            if stop():
                raise Abandoned
            scores.append(self._score(completion))
        return scores

    def _score(self, completion: Completion) -> float | None:
        answers = self._answers(completion.example)
        if not answers:
            return None
        if self.needs_ending and completion.truncated:
            return 0.0
        reply = self.wrapper.reply(completion).rpartition("<answer>")[2].partition("</answer>")[0]
        return max(self.compare(reply, answer) for answer in answers)

    def _answers(self, example: Example) -> list[str]:
        if "answer" not in example.row:
            raise missing_column(f"reward={self.name}", "answer", example)
        value = example.row["answer"]
        answers = [answer for answer in (value if isinstance(value, list) else [value]) if answer is not None]
        if not all(isinstance(answer, str | int | float) for answer in answers):
            raise UserError(
                f"reward={self.name} needs an answer that is text, a number or a list of them, "
                f"but example {example.index} has {excerpt(value)}."
            )
        return [str(answer) for answer in answers if str(answer).strip()]


def word_f1(reply: str, answer: str) -> float:
    said, wanted = Counter(_words(reply)), Counter(_words(answer))
    if not wanted:
        return exact_match(reply, answer)  # an answer of symbols alone
    return 2 * (said & wanted).total() / (said.total() + wanted.total())


def exact_match(reply: str, answer: str) -> float:
    said, wanted = (" ".join(_fold(text).split()).removesuffix(".") for text in (reply, answer))
    return float(said == wanted)


def _fold(text: str) -> str:
    return unicodedata.normalize("NFC", text).casefold()


def _words(text: str) -> list[str]:
    """Punctuation separates words, except that a number keeps its sign and its decimals."""
    words = []
    for piece in _NUMBER.split(_UNSPACED.sub(r" \g<0> ", _fold(text))):
        if _NUMBER.fullmatch(piece):
            words.append(piece)
        else:
            words += "".join(" " if unicodedata.category(char)[0] in "PS" else char for char in piece).split()
    return words
