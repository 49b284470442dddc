"""Rewards that compare a completion with the row's `answer`."""

import ast
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from padless.batch import Completion, Example
from padless.envs.context import excerpt, missing_column_error
from padless.errors import UserError
from padless.rewards.base import ScoringAborted, ShouldStop, WorkerFunctions
from padless.rewards.reply import ReplyExtractor
from padless.worker.client import CallFailed
from padless.worker.protocol import CallArguments

# Kana and Han are written without spaces, so each character counts as a word.
_UNSPACED = re.compile("[\u3040-\u30ff\u3400-\u9fff]")
_NUMBER = re.compile(r"((?<!\w)-?\d+(?:[.,]\d+)*(?!\w))")
_ESCAPE = r"""\\(?:[\\'"nrt]|x[0-9a-f]{2}|u[0-9a-f]{4})"""
_QUOTED = re.compile("|".join(rf"{quote}(?:[^{quote}\\\n\r\0]|{_ESCAPE})*+{quote}" for quote in "'\""))
_TEXT_LIST = re.compile(rf"\[(?:(?:{_QUOTED.pattern}),?\s*)++\]")  # NumPy prints no commas
_TAGGED = re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.S)
_LEFT_OPEN = re.compile(r"^ *<answer>|<answer>(?=[-\w\\$(\n])", re.M)  # and not just spoken of


@dataclass(frozen=True)
class AnswerReward:
    """The best match with the answer, or with any of a list of answers."""

    name: str
    compare: Callable[[str, str], float]  # (reply, answer)
    needs_ending: bool = False  # a completion that was cut off scores 0
    wrapper: ReplyExtractor = field(default_factory=ReplyExtractor)
    lists_are_text: bool = False

    def check(self, example: Example) -> None:
        self._answers(example)

    def __call__(
        self, completions: list[Completion], stop: ShouldStop, steps_done: int = 0
    ) -> list[float | None]:
        scores: list[float | None] = []
        for completion in completions:
            if stop():
                raise ScoringAborted
            scores.append(self._score(completion))
        return scores

    def _score(self, completion: Completion) -> float | None:
        answers = self._answers(completion.example)
        if not answers:
            return None
        if self.needs_ending and completion.truncated:
            return 0.0
        reply = _inside_tag(self.wrapper.reply(completion))
        return max(self.compare(reply, answer) for answer in answers)

    def _answers(self, example: Example) -> list[str]:
        if "answer" not in example.row:
            raise missing_column_error(f"reward={self.name}", "answer", example)
        value = example.row["answer"]
        if self.lists_are_text and isinstance(value, str) and _TEXT_LIST.fullmatch(value):
            value = [value, *map(ast.literal_eval, _QUOTED.findall(value))]
        answers = [answer for answer in (value if isinstance(value, list) else [value]) if answer is not None]
        if not all(isinstance(answer, str | int | float) for answer in answers):
            raise UserError(
                f"reward={self.name} needs an answer that is text, a number or a list of them, "
                f"but example {example.index} has {excerpt(value)}."
            )
        return [text for answer in answers for text in _spellings(answer) if text.strip()]


def _spellings(answer: str | float) -> list[str]:
    if type(answer) is not float:  # a number read from JSON prints as it was written
        return [str(answer)]
    if math.isnan(answer):  # pandas' null
        return []
    return [str(answer), str(int(answer))] if answer.is_integer() else [str(answer)]


def _inside_tag(reply: str) -> str:
    tagged = [text for text in _TAGGED.findall(reply) if text.strip()]
    return tagged[-1] if tagged else _LEFT_OPEN.split(reply)[-1].partition("</answer>")[0]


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


# MERGED: `maths.py` in a process of its own: math-verify's alarm cannot stop arithmetic in compiled code.

MATH_TIMEOUT_SECONDS = 15  # math-verify allows itself 5 for each of two parses and the comparison


class MathGrader:
    def __init__(self) -> None:
        self._maths: WorkerFunctions | None = None

    def match(self, reply: str, answer: str) -> float:
        self._maths = self._maths or WorkerFunctions(Path(__file__).with_name("maths.py"))
        call = CallArguments({"reply": reply, "answer": answer}, [])
        try:
            return self._maths.call("math_match", [call], MATH_TIMEOUT_SECONDS, lambda: False)[0]["result"]
        except CallFailed:
            return 0.0  # a reply such as 5^{5^{5^{5^5}}} is wrong, and no reason to end the run

    def close(self) -> None:
        if self._maths:
            self._maths.close()


MATH_GRADER = MathGrader()  # it keeps no state, so one serves every job
