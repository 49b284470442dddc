"""Decides whether a reply's final answer equals the expected answer, with math-verify.

Most of this file finds the final answer in a reply, and covers cases that math-verify alone gets wrong.
`answers.MathGrader` imports it by path in a worker process, so it must not import torch.
"""

import logging
import math
import re
from decimal import Decimal
from functools import lru_cache
from typing import Any

from math_verify import parse, verify
from sympy import Float, Rational

from padless.rewards import notation
from padless.rewards.notation import Notation

# math-verify's warnings print whole completions to the terminal, unescaped.
logging.getLogger("math_verify").setLevel(logging.CRITICAL)

# An atomic group, so that backtracking cannot read "1,000,000" as three numbers.
_NUMBER = r"(?>(?:\$-|-?\$?)(?:\d{1,3}(?:[, ]\d{3})+(?!\d)|\d+)(?:\.\d+)?)"
_SEPARATOR = r"(?>[\s,;]+(?:(?:or|and)\s+)?)"
# A list of guesses: three or more numbers, or two joined by "or".
_GUESSES = re.compile(rf"(?<![\d.]){_NUMBER}(?:(?:{_SEPARATOR}{_NUMBER}){{2,}}|,?\s+or\s+{_NUMBER})")
_SCIENTIFIC = re.compile(r"(?<![\w.])(?:\d+\.?\d*|\.\d+)[eE][-+]?\d{1,3}(?!\w|\.\d)")
_PLUS = re.compile(r"((?:[:=*]|(?<![\w\\])(?:is|of|equals) )[ $]*)\+(?=\d)")  # a sign, not a sum

# GSM8K puts #### before the final answer, but in Markdown that starts a heading.
_MARK = re.compile(r"(?<!#)####(?!#)[\s*]*+(?i:(?:the )?(?:final )?answer(?: is|:)[: *]*+)?(.+)")
# Where the value on a `####` line ends, and words or punctuation begin.
_AFTER_VALUE = re.compile(
    r"(?:[.:]|[,;:!]?(?<![{\s])\s++\(?(?!(?:and|or) [-$\d\\]))[^\W\d]{2}|\.\s|[.,;:!]?$"
)
_UNIT = re.compile(r"(?:(?<![).:]) \(?(?:[a-z][\w/^]*|[A-Z]{3})){,3}\W*")
_PRODUCT = re.compile(r"\\cdot|\\times|\w ?\* ?\w|^[a-z](?: [a-z])+$")
_ANNOUNCED = re.compile(r"(?i)answer(?=\D{,30}\d)")
_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
_BETWEEN_GUESSES = re.compile(r"(?:[\s,;$(){}]|\\[][()]|\\q?quad|\\text|\bor\b|\band\b|\b\w *=)*+")


def math_match(reply: str, answer: str) -> float:
    """Return 1 if the reply's final answer is mathematically equal to `answer`, and otherwise 0."""
    answer = answer.rpartition("####")[2].strip()
    texts = [_PLUS.sub(r"\1", notation.normalize_amounts(text)) for text in (reply, answer)]
    # `50%` matches both 50 and 0.5, so try both readings. Both drop the percent sign, because the only
    # version of the LaTeX parser that is compatible with Hydra fails on it.
    readings = (
        tuple(notation.expand_scales(text, units) for text in texts)
        for units in (notation.possible_units(texts[1]), set())
    )
    return float(any(_matches(*reading) for reading in dict.fromkeys(readings)))


def _matches(reply: str, answer: str) -> bool:
    """Return whether the reply is correct. Times, dates, ranges and ratios are compared part by part."""
    start, end = _find_last_boxes(answer)
    detected = notation.detect_notation(answer[start : end or None])
    if not detected:
        return _equal_as_math(reply, answer)
    kind, value = detected
    final = _find_final_text(reply, kind)
    found = kind.find_all(final)
    if not found:  # `3` may still answer `3 pm`, and `3/4` may answer `3:4`
        if kind is notation.TIME and (hour := notation.parse_whole_hour(value)):
            return _equal_as_math(reply, hour)
        if kind is notation.RATIO and value.count(":") == 1:
            return _equal_as_math(reply, value.replace(":", "/"))
        return False
    lists_guesses = len(found) > 1 and re.fullmatch(_SEPARATOR, final[found[-2].end() : found[-1].start()])
    return not lists_guesses and kind.equal(found[-1][0], value)


def _find_final_text(reply: str, kind: Notation) -> str:
    """Return the part of the reply in which to look for a time, date, range or ratio.

    That is the last `####` line, or else the last `\\boxed{}`, or else the text after the last word "answer".
    """
    start, end = _find_last_boxes(reply)
    for line in reversed(_MARK.findall(reply, end)):
        text = notation.strip_markup(line)
        if kind.find_all(text) or _read_marked_line(line.rstrip(), True, is_last=False, is_only=False):
            return text
    if end:
        return notation.strip_markup(reply[start:end])
    announced = [match.end() for match in _ANNOUNCED.finditer(reply)]
    return notation.strip_markup(reply[max(announced, default=0) :])


def _equal_as_math(reply: str, answer: str) -> bool:
    """Compare the reply's final answer with `answer` as mathematical expressions, or as words."""
    expected = _parse_answer(answer)
    value = expected[0] if expected else None
    if getattr(value, "is_Number", False):  # otherwise `2e-1` may be about Euler's number
        reply = notation.simplify_whole_hours(_SCIENTIFIC.sub(_to_decimal, reply))
    if getattr(value, "is_Integer", False) and not _BOX.search(reply):
        reply = notation.mask_times(reply)
    if getattr(value, "is_number", False):
        # math-verify would pick one number out of a list of guesses.
        reply = _GUESSES.sub("several numbers", reply)
    predicted = _parse_reply(reply, value)
    if predicted and notation.is_date_time_or_range(str(predicted[-1])):
        # Do not evaluate a date or a range such as `10-20` as arithmetic. Identical text still matches:
        # math-verify strips the `ab` of `1-2ab` as if it were a unit, which makes that look like a range.
        return bool(expected) and predicted[-1] == str(expected[-1]).replace(" ", "")
    if (word := _extract_word(expected)) and not (predicted and _PRODUCT.search(str(predicted[-1]))):
        if word == _extract_word(predicted):
            return True
        if not re.fullmatch("(?!NO|YES)[A-Z]{2,3}", str(expected[-1])):  # a product of variables, like IR
            return False  # as a product of letters, "on" would equal "no"
    is_equal = verify(expected, predicted, float_rounding=_decimal_places(expected + predicted))
    return is_equal and not _tiny_numbers_differ(expected, predicted)


@lru_cache(maxsize=4096)
def _parse_answer(answer: str) -> list[Any]:
    """Parse the expected answer: a number, LaTeX with or without `$`, or a solution with `\\boxed{}`."""
    if re.fullmatch(rf"[-+$]*{_SCIENTIFIC.pattern}\$?", answer):
        answer = _SCIENTIFIC.sub(_to_decimal, answer)
    if re.fullmatch(_NUMBER, answer) or re.search(r"\\boxed|\$.+\$|\\\(", answer):
        return parse(answer)
    return _parse_bare(answer)


def _parse_reply(reply: str, expected: Any) -> list[Any]:
    """Parse the reply's final answer.

    The last `####` line or `\\boxed{}` overrules earlier ones. If the expected answer is a set or tuple and
    the last box holds a single value, all boxes are read together.
    """
    start, end = _find_last_boxes(reply)
    reply, wants_number = reply.rstrip(), getattr(expected, "is_number", False)
    for mark in reversed(list(_MARK.finditer(reply, end))):
        is_last = mark.end() == len(reply)
        is_only = is_last and not end and reply.count("####") == 1
        if marked := _read_marked_line(mark[1].rstrip(), wants_number, is_last, is_only):
            return parse(marked) if re.fullmatch(rf"{_NUMBER}\W*", marked) else _parse_bare(marked)
    if _BOX.search(reply, 0, start):
        last = parse(reply[start:]) or _parse_bare(reply[start:])
        if not getattr(expected, "is_iterable", False) or (last and getattr(last[0], "is_iterable", False)):
            return last
    return parse(reply) or _parse_bare(reply)


def _read_marked_line(line: str, wants_number: bool, is_last: bool, is_only: bool) -> str | None:
    """Return the answer in the text after a GSM8K-style `####`, or None if it is a Markdown heading.

    An answer is a value, optionally followed by a unit such as "km". `is_last` means that the line ends the
    reply. If the reply also has no other `####` and no `\\boxed{}` (`is_only`), any words may follow the
    value.
    """
    cut = next(_AFTER_VALUE.finditer(line)).start()
    value, rest = line[:cut], line[cut:]
    if re.match(r"[^\W\d]{2}", line):  # a word may be a heading
        return value if not wants_number and " " not in line and (is_last or line.islower()) else None
    if line[:1].isalpha():
        return None if rest.strip(".,;:!") else value
    if not re.match(r"[-+$\\(\[{.\d]", line):
        return None
    return value if _UNIT.fullmatch(line, cut) or (is_only and "=" not in rest) else None


def _find_last_boxes(reply: str) -> tuple[int, int]:
    """Return the span of the last `\\boxed{}`, or (0, 0) if there is none.

    Boxes joined to the last one, as in `\\boxed{1} or \\boxed{2}`, are part of the span.
    """
    start = end = 0
    while box := _BOX.search(reply, end):
        between = reply[end : box.start()]
        is_apart = "\n" in between and not re.search("[,;]|or|and", between)
        if not end or is_apart or not _BETWEEN_GUESSES.fullmatch(between):
            start = box.start()
        depth, end = 1, box.end()
        while depth and end < len(reply):
            depth += {"{": 1, "}": -1}.get(reply[end], 0)
            end += 1
    return start, end


def _parse_bare(text: str) -> list[Any]:
    """Parse LaTeX that has no `$...$` or `\\boxed{}` around it."""
    return parse(rf"\boxed{{{text.strip()}}}")


def _to_decimal(number: re.Match[str]) -> str:
    return format(Decimal(number[0]), "f")


def _extract_word(parsed: list[Any]) -> str | None:
    """Return the parsed answer in lower case if it is a word such as "yes", and otherwise None.

    Letters that look like a product of variables, such as `xy`, are not a word.
    """
    text = re.sub(r"\\(?:text|math)\w*|[{}$*.\s]", "", str(parsed[-1])) if parsed else ""
    if not text.isalpha() or re.fullmatch("a?b?c?x?y?z?|[^aeiouA-Z]{,3}|.|pi", text):
        return None
    return text.casefold()


def _decimal_places(parsed: list[Any]) -> int:
    """Return how many decimal places to compare: enough for four significant digits, and at least six.

    With math-verify's fixed six places, all very small numbers would be equal.
    """
    numbers = [n for item in parsed if hasattr(item, "atoms") for n in item.atoms(Float, Rational)]
    sizes = [Decimal(repr(float(number))) for number in numbers if 0 < abs(number) < 1e15]
    places = [6, *(3 - size.adjusted() for size in sizes)]  # four significant digits
    if len(sizes) == 2 and all(isinstance(number, Float) for number in numbers):
        places.append(min(12, *(-int(size.as_tuple().exponent) for size in sizes)))  # as many as both give
    return max(places)


def _tiny_numbers_differ(expected: list[Any], predicted: list[Any]) -> bool:
    """Return whether two tiny numbers differ. math-verify takes 10^{-20} and twice that to be equal."""
    try:
        expected_value, predicted_value = float(expected[0]), float(predicted[0])
    except (TypeError, ValueError):
        return False
    return abs(expected_value) < 1e-6 and not math.isclose(expected_value, predicted_value, rel_tol=1e-3)
