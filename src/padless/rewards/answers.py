"""The built-in rewards that compare a reply with a dataset's `answer` column: `f1`, `exact` and `math`."""

import ast
import math
import re
import unicodedata
from collections import Counter
from pathlib import Path

from padless.batch import Completion, Example
from padless.envs.run_context import RunContext, excerpt
from padless.errors import UserError
from padless.rewards.base import ScoringAborted, ShouldStop, WorkerFunctions
from padless.rewards.reply import ReplyExtractor
from padless.worker.client import CallFailed
from padless.worker.protocol import CallArguments

MATH_TIMEOUT_SECONDS = 15  # math-verify allows itself 5 for each of two parses and for the comparison

# Kana and Han are written without spaces, so each character counts as a word.
_UNSPACED = re.compile("[\u3040-\u30ff\u3400-\u9fff]")
_NUMBER = re.compile(r"((?<!\w)-?\d+(?:[.,]\d+)*(?!\w))")
_ESCAPE = r"""\\(?:[\\'"nrt]|x[0-9a-f]{2}|u[0-9a-f]{4})"""
_QUOTED = re.compile("|".join(rf"{quote}(?:[^{quote}\\\n\r\0]|{_ESCAPE})*+{quote}" for quote in "'\""))
_TEXT_LIST = re.compile(rf"\[(?:(?:{_QUOTED.pattern}),?\s*)++\]")  # ['a', 'b'], or NumPy's ['a' 'b']
_ANSWER_TAG = re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.S)
# An opening tag that starts an answer, unlike the one in "put it in <answer> tags".
_UNCLOSED_ANSWER_TAG = re.compile(r"^ *<answer>|<answer>(?=[-\w\\$(\n])", re.M)


class AnswerReward:
    """Scores a reply against the dataset row's answer. With a list of answers, the best match counts."""

    def __init__(self, name: str, context: RunContext) -> None:
        self.name = name
        self.context = context
        self.compare = {"f1": word_f1, "exact": exact_match, "math": MATH_GRADER.match}[name]
        self.extractor = ReplyExtractor(context.chat)

    def check(self, example: Example) -> None:
        self._read_answers(example)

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
        answers = self._read_answers(completion.example)
        if not answers:
            return None
        if self.name == "math" and completion.truncated:
            return 0.0
        reply = _extract_answer_tag(self.extractor.reply(completion))
        return max(self.compare(reply, answer) for answer in answers)

    def _read_answers(self, example: Example) -> list[str]:
        """Return the example's acceptable answers as text. A null or empty answer gives an empty list."""
        if "answer" not in example.row:
            raise self.context.missing_column_error(f"reward={self.name}", "answer", example)
        value = example.row["answer"]
        if self.context.lists_are_text and isinstance(value, str) and _TEXT_LIST.fullmatch(value):
            value = [value, *map(ast.literal_eval, _QUOTED.findall(value))]
        answers = [answer for answer in (value if isinstance(value, list) else [value]) if answer is not None]
        if not all(isinstance(answer, str | int | float) for answer in answers):
            raise UserError(
                f"reward={self.name} needs an answer that is text, a number or a list of them, "
                f"but example {example.index} has {excerpt(value)}."
            )
        return [text for answer in answers for text in _spellings(answer) if text.strip()]


def _spellings(answer: str | float) -> list[str]:
    """Return the texts that stand for an answer: both "18.0" and "18" for the float 18.0."""
    if type(answer) is not float:  # a number from a JSON file is a subclass that prints as it was written
        return [str(answer)]
    if math.isnan(answer):  # pandas' null
        return []
    return [str(answer), str(int(answer))] if answer.is_integer() else [str(answer)]


def _extract_answer_tag(reply: str) -> str:
    """Return the text in the last `<answer>` tag, closed or not, or the whole reply if it has none."""
    tagged = [text for text in _ANSWER_TAG.findall(reply) if text.strip()]
    return tagged[-1] if tagged else _UNCLOSED_ANSWER_TAG.split(reply)[-1].partition("</answer>")[0]


def word_f1(reply: str, answer: str) -> float:
    """Return the F1 score of the reply's words against the answer's, ignoring case and punctuation."""
    reply_words, answer_words = Counter(_split_words(reply)), Counter(_split_words(answer))
    if not answer_words:
        return exact_match(reply, answer)  # the answer has only symbols, such as "+"
    return 2 * (reply_words & answer_words).total() / (reply_words.total() + answer_words.total())


def exact_match(reply: str, answer: str) -> float:
    """Return 1 if the texts are equal apart from case, spacing and a final full stop, and otherwise 0."""
    reply, answer = (" ".join(_fold_case(text).split()).removesuffix(".") for text in (reply, answer))
    return float(reply == answer)


def _fold_case(text: str) -> str:
    return unicodedata.normalize("NFC", text).casefold()


def _split_words(text: str) -> list[str]:
    """Split text at spaces, punctuation and symbols. A number keeps its sign and its decimals."""
    words = []
    for piece in _NUMBER.split(_UNSPACED.sub(r" \g<0> ", _fold_case(text))):
        if _NUMBER.fullmatch(piece):
            words.append(piece)
        else:
            words += "".join(" " if unicodedata.category(char)[0] in "PS" else char for char in piece).split()
    return words


class MathGrader:
    """Grades math answers with `maths.math_match` in a subprocess, which is started on first use.

    math-verify's own timeout cannot interrupt arithmetic in compiled code, whereas a process can be killed.
    """

    def __init__(self) -> None:
        self._functions: WorkerFunctions | None = None

    def match(self, reply: str, answer: str) -> float:
        if self._functions is None:
            self._functions = WorkerFunctions(Path(__file__).with_name("maths.py"))
        call = CallArguments({"reply": reply, "answer": answer}, [])
        try:
            [output] = self._functions.call("math_match", [call], MATH_TIMEOUT_SECONDS, lambda: False)
        except CallFailed:
            return 0.0  # a reply such as 5^{5^{5^{5^5}}} is a wrong answer, not a reason to end the run
        return output["result"]

    def close(self) -> None:
        if self._functions:
            self._functions.close()


MATH_GRADER = MathGrader()  # grading is stateless, so all of a process's rewards share one worker
