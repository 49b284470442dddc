"""Whether a reply's final answer equals the expected one, by math-verify."""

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

# Its warnings print whole completions to the terminal, unescaped.
logging.getLogger("math_verify").setLevel(logging.CRITICAL)

# Atomic, so that "1,000,000" is never read again as three numbers.
_NUMBER = r"(?>(?:\$-|-?\$?)(?:\d{1,3}(?:[, ]\d{3})+(?!\d)|\d+)(?:\.\d+)?)"
_SEPARATOR = r"(?>[\s,;]+(?:(?:or|and)\s+)?)"
_GUESSES = re.compile(rf"(?<![\d.]){_NUMBER}(?:(?:{_SEPARATOR}{_NUMBER}){{2,}}|,?\s+or\s+{_NUMBER})")
_SCIENTIFIC = re.compile(r"(?<![\w.])(?:\d+\.?\d*|\.\d+)[eE][-+]?\d{1,3}(?!\w|\.\d)")
_PLUS = re.compile(r"((?:[:=*]|(?<![\w\\])(?:is|of|equals) )[ $]*)\+(?=\d)")  # a sign, not a sum

# GSM8K's mark, which is also Markdown's for a heading.
_MARK = re.compile(r"(?<!#)####(?!#)[\s*]*+(?i:(?:the )?(?:final )?answer(?: is|:)[: *]*+)?(.+)")
_AFTER_VALUE = re.compile(
    r"(?:[.:]|[,;:!]?(?<![{\s])\s++\(?(?!(?:and|or) [-$\d\\]))[^\W\d]{2}|\.\s|[.,;:!]?$"
)
_UNIT = re.compile(r"(?:(?<![).:]) \(?(?:[a-z][\w/^]*|[A-Z]{3})){,3}\W*")
_TIMES = re.compile(r"\\cdot|\\times|\w ?\* ?\w|^[a-z](?: [a-z])+$")
_ANNOUNCED = re.compile(r"(?i)answer(?=\D{,30}\d)")
_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
_BETWEEN_GUESSES = re.compile(r"(?:[\s,;$(){}]|\\[][()]|\\q?quad|\\text|\bor\b|\band\b|\b\w *=)*+")


def math_match(reply: str, answer: str) -> float:
    answer = answer.rpartition("####")[2].strip()
    texts = [_PLUS.sub(r"\1", notation.normalize_amounts(text)) for text in (reply, answer)]
    # `50%` answers both 50 and 0.5. The LaTeX parser that installs beside Hydra fails on a percent sign.
    readings = (
        tuple(notation.expand_scales(text, units) for text in texts)
        for units in (notation.possible_units(texts[1]), set())
    )
    return float(any(_matches(*reading) for reading in dict.fromkeys(readings)))


def _matches(reply: str, answer: str) -> bool:
    start, end = _last_boxes(answer)
    if not (found := notation.detect_notation(answer[start : end or None])):
        return _equal_maths(reply, answer)
    kind, value = found
    final = _final_text(reply, kind)
    if not (said := kind.find_all(final)):
        if kind is notation.TIME and (hour := notation.parse_whole_hour(value)):
            return _equal_maths(reply, hour)
        return (
            kind is notation.RATIO and value.count(":") == 1 and _equal_maths(reply, value.replace(":", "/"))
        )
    is_a_guess = len(said) > 1 and re.fullmatch(_SEPARATOR, final[said[-2].end() : said[-1].start()])
    return not is_a_guess and kind.equal(said[-1][0], value)


def _final_text(reply: str, kind: Notation) -> str:
    """Where a time, date, range or ratio is looked for: the last marked line or box, or else the prose."""
    start, end = _last_boxes(reply)
    for line in reversed(_MARK.findall(reply, end)):
        if kind.find_all(text := notation.strip_markup(line)) or _marked(line.rstrip(), False, False, True):
            return text
    if end:
        return notation.strip_markup(reply[start:end])
    announced = [match.end() for match in _ANNOUNCED.finditer(reply)]
    return notation.strip_markup(reply[max(announced, default=0) :])


def _equal_maths(reply: str, answer: str) -> bool:
    expected = _parse_answer(answer)
    value = expected[0] if expected else None
    if getattr(value, "is_Number", False):  # otherwise `2e-1` may be about Euler's number
        reply = notation.simplify_whole_hours(_SCIENTIFIC.sub(_as_decimal, reply))
    if getattr(value, "is_Integer", False) and not _BOX.search(reply):
        reply = notation.mask_times(reply)
    if getattr(value, "is_number", False):
        # math-verify would pick one number out of a list of guesses.
        reply = _GUESSES.sub("several numbers", reply)
    said = _parse_final(reply, value)
    if said and notation.is_date_time_or_range(str(said[-1])):
        # Unless both are spelt alike: math-verify takes the `ab` of `1-2ab` for a unit, and leaves `1-2`.
        return bool(expected) and said[-1] == str(expected[-1]).replace(" ", "")
    if (word := _word(expected)) and not (said and _TIMES.search(str(said[-1]))):
        if word == _word(said):
            return True
        if not re.fullmatch("(?!NO|YES)[A-Z]{2,3}", str(expected[-1])):  # such as IR
            return False  # as a product of letters, "on" would equal "no"
    return verify(expected, said, float_rounding=_places(expected + said)) and not _apart(expected, said)


@lru_cache(maxsize=4096)
def _parse_answer(answer: str) -> list[Any]:
    """An answer is a number, bare or delimited LaTeX, or a solution that ends in a box."""
    if re.fullmatch(rf"[-+$]*{_SCIENTIFIC.pattern}\$?", answer):
        answer = _SCIENTIFIC.sub(_as_decimal, answer)
    if re.fullmatch(_NUMBER, answer) or re.search(r"\\boxed|\$.+\$|\\\(", answer):
        return parse(answer)
    return _parse_bare(answer)


def _parse_final(reply: str, expected: Any) -> list[Any]:
    """The last marked or boxed answer overrules earlier ones, unless it is one part of several."""
    start, end = _last_boxes(reply)
    reply = reply.rstrip()
    for mark in reversed(list(_MARK.finditer(reply, end))):
        is_last = mark.end() == len(reply)
        is_alone = is_last and not end and reply.count("####") == 1
        if marked := _marked(mark[1].rstrip(), is_last, is_alone, getattr(expected, "is_number", False)):
            return parse(marked) if re.fullmatch(rf"{_NUMBER}\W*", marked) else _parse_bare(marked)
    if _BOX.search(reply, 0, start):
        last = parse(reply[start:]) or _parse_bare(reply[start:])
        if not getattr(expected, "is_iterable", False) or (last and getattr(last[0], "is_iterable", False)):
            return last
    return parse(reply) or _parse_bare(reply)


def _marked(line: str, is_last: bool, is_alone: bool, wants_number: bool) -> str | None:
    """The line's value, if it has no more than a unit besides. A reply's only answer may go on in words."""
    cut = next(_AFTER_VALUE.finditer(line)).start()
    value, rest = line[:cut], line[cut:]
    if re.match(r"[^\W\d]{2}", line):  # a word may be a title
        return value if not wants_number and " " not in line and (is_last or line.islower()) else None
    if line[:1].isalpha():
        return None if rest.strip(".,;:!") else value
    if not re.match(r"[-+$\\(\[{.\d]", line):
        return None
    return value if _UNIT.fullmatch(line, cut) or (is_alone and "=" not in rest) else None


def _last_boxes(reply: str) -> tuple[int, int]:
    """Where the last box lies, with any that it is listed with."""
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
    return parse(rf"\boxed{{{text.strip()}}}")


def _as_decimal(number: re.Match[str]) -> str:
    return format(Decimal(number[0]), "f")


def _word(parsed: list[Any]) -> str | None:
    """The answer, if it is letters alone, and no product such as `ab` or `xy`."""
    text = re.sub(r"\\(?:text|math)\w*|[{}$*.\s]", "", str(parsed[-1])) if parsed else ""
    return (
        text.casefold()
        if text.isalpha() and not re.fullmatch("a?b?c?x?y?z?|[^aeiouA-Z]{,3}|.|pi", text)
        else None
    )


def _places(parsed: list[Any]) -> int:
    """Decimals to compare. With math-verify's six, all small numbers would be equal."""
    numbers = [n for each in parsed if hasattr(each, "atoms") for n in each.atoms(Float, Rational)]
    sizes = [Decimal(repr(float(number))) for number in numbers if 0 < abs(number) < 1e15]
    places = [6, *(3 - size.adjusted() for size in sizes)]  # four digits that count
    if len(sizes) == 2 and all(isinstance(number, Float) for number in numbers):
        places.append(min(12, *(-int(size.as_tuple().exponent) for size in sizes)))  # as many as both give
    return max(places)


def _apart(expected: list[Any], said: list[Any]) -> bool:
    """math-verify takes any tiny difference for zero, as between 10^{-20} and twice that."""
    try:
        wanted, given = float(expected[0]), float(said[0])
    except (TypeError, ValueError):
        return False
    return abs(wanted) < 1e-6 and not math.isclose(wanted, given, rel_tol=1e-3)
