"""Whether a reply's final answer equals the expected one, by math-verify."""

import logging
import re
from functools import lru_cache
from typing import Any

from math_verify import parse, verify

# Its warnings print whole completions to the terminal, unescaped.
logging.getLogger("math_verify").setLevel(logging.CRITICAL)

# Atomic, so that "1,000,000" is never read again as three numbers.
_NUMBER = r"(?>-?\$?(?:\d{1,3}(?:[, ]\d{3})+(?!\d)|\d+)(?:\.\d+)?)"
_SEPARATOR = r"(?>[\s,;]+(?:(?:or|and)\s+)?)"
_GUESSES = re.compile(rf"(?<![\d.]){_NUMBER}(?:(?:{_SEPARATOR}{_NUMBER}){{2,}}|,?\s+or\s+{_NUMBER})")
_MARKED = re.compile(rf"####\s*({_NUMBER})\s*\Z")


def math_match(reply: str, answer: str) -> float:
    expected = _parse_answer(answer)
    if marked := _MARKED.search(reply):
        reply = marked[1]
    if expected and getattr(expected[0], "is_number", False):
        # math-verify would pick one number out of a list of guesses.
        reply = _GUESSES.sub("several numbers", reply)
    return float(verify(expected, parse(reply) or _parse_bare(reply)))


@lru_cache(maxsize=4096)
def _parse_answer(answer: str) -> list[Any]:
    """An answer is a number, bare or delimited LaTeX, or a solution that ends in `#### 18` or a box."""
    answer = answer.rpartition("####")[2].strip()
    if re.fullmatch(_NUMBER, answer) or re.search(r"\\boxed|\$.+\$|\\\(", answer):
        return parse(answer)
    return _parse_bare(answer)


def _parse_bare(text: str) -> list[Any]:
    return parse(rf"\boxed{{{text.strip()}}}")
