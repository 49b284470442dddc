"""Parses everyday notations for the math reward: amounts, percentages, times, dates, ranges and ratios.

math-verify reads these as arithmetic: the times `1:15` and `2:30` as equal fractions, and the date
`2023-05-01` as the subtraction 2023 - 5 - 1.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction

_DECIMAL = r"(?>(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?)"
_SPACE = r"(?:\s|\\[,;! ]|~){,4}+"


def _allow_latex_text(pattern: str) -> str:
    """Extend a pattern so that it also matches inside LaTeX's `\\text{}`."""
    return rf"(?:\\(?:text|mathrm)\{{\s*(?:{pattern})\s*\}}|{pattern})"


# Currency and degree signs to remove. A bare `$` is not matched, since it may start a LaTeX formula.
_CURRENCY = re.compile(
    _allow_latex_text(r"(?:\bUS)?\\\$|[\u00a2-\u00a5\u20a0-\u20c0\uffe5]|\\(?:euro|pounds)(?![a-z])")
    + r"|\b(?:US|[ACR])(?=\$\d)|\u00b0(?: ?[CF]\b)?"
)
_MINUS = re.compile(r"[\u2212\uff0d]|(?<!\w)\u2013(?=\$?\d)")
_MINUS_DOLLAR = re.compile(r"(?<![\w$)}])(?<!\d )-\$(?=\.?\d)")
_CENTS = re.compile(r"(?:(?<=\$)|(?<=\$-))(?=\.\d)")  # math-verify needs the 0 of `$0.50`
_THIN_SPACE = re.compile(r"(?<=\d)(?:,?\\[,!]|[\u2009\u202f])(?=\d{3}(?!\d))")
_NUMBER_IN_TEXT = re.compile(rf"\\text(?:bf|rm)?\{{\s*(-?{_DECIMAL})( [a-z ]+)\}}")

_POWERS_OF_TEN = {"%": -2, "per": -2, "thousand": 3, "million": 6, "billion": 9, "trillion": 12}
_SCALE_WORD = _allow_latex_text(r"\\?%(?! ?\d)|per ?cent\b|(?:thousand|[mb]illion|trillion)\b")
_SCALE = re.compile(rf"(?:(?<![\d.])(?P<number>{_DECIMAL}|\.\d+)|(?<=\}})){_SPACE}(?P<scale>{_SCALE_WORD})")


def normalize_amounts(text: str) -> str:
    """Remove currency signs, degree signs and thin spaces, and put each minus sign next to its number."""
    text = _MINUS_DOLLAR.sub("$-", _MINUS.sub("-", _CURRENCY.sub("", text))).replace("\uff05", "%")
    return _NUMBER_IN_TEXT.sub(r"\1\\text{\2}", _THIN_SPACE.sub("", _CENTS.sub("0", text)))


def possible_units(answer: str) -> set[int]:
    """Return the scales, as powers of ten, in which the question may have asked for this answer.

    The answer `5` may be meant in per cent, thousands or millions. `5 million` can only be millions.
    """
    return set(map(_power_of_ten, _SCALE.finditer(answer))) or set(_POWERS_OF_TEN.values())


def expand_scales(text: str, units: set[int]) -> str:
    """Rewrite `50%` as 0.5 and `5 million` as 5000000.

    A scale whose power of ten is in `units` is dropped instead, which gives 50 and 5.
    """

    def value(match: re.Match[str]) -> str:
        if (power := _power_of_ten(match)) in units:
            return match["number"] or ""
        if not match["number"]:  # the scale follows a LaTeX fraction
            return rf" \cdot 10^{{{power}}}"
        return format(Decimal(f"{match['number'].replace(',', '')}e{power}"), "f")

    return _SCALE.sub(value, text)


def _power_of_ten(scaled: re.Match[str]) -> int:
    return next(power for word, power in _POWERS_OF_TEN.items() if word in scaled["scale"])


@dataclass(frozen=True)
class Notation:
    """A way of writing one value as several numbers, such as a date, and how to compare two such values."""

    pattern: str
    equal: Callable[[str, str], bool]

    def find_all(self, text: str) -> list[re.Match[str]]:
        """Find this notation (such as a date) in `text`, except inside a longer number or formula."""
        return list(re.finditer(rf"(?<![\w^/+-])(?<!\d[.:,])(?:{self.pattern})(?![\w^/+\\]|[-.:]\d)", text))


_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_MONTH_ENDINGS = "uary|ruary|ch|il|e|y|ust|t|tember|ober|ember"  # so that `5 marbles` is not a date
_MONTH, _DAY = rf"(?:{'|'.join(_MONTHS)})(?:{_MONTH_ENDINGS})?\b\.?", r"\d{1,2}(?:st|nd|rd|th)?"
_HALF_OF_DAY = r" ?[ap]\.?m\b\.?"
_CLOCK = r"\d{1,3}(?::[0-5]\d){1,2}(?:\.\d+)?"


def _parse_numbers(text: str, pattern: str = _DECIMAL) -> list[Fraction]:
    return [Fraction(Decimal(number.replace(",", ""))) for number in re.findall(pattern, text)]


def _same_date(first: str, second: str) -> bool:
    def fields(text: str) -> list[Fraction | int]:
        numbers = _parse_numbers(text, r"\d+")
        months = [number for number, name in enumerate(_MONTHS, 1) if name in text]
        return [*numbers[1:], months[0], numbers[0]] if months else list(numbers)

    return fields(first) == fields(second)


def _same_time(first: str, second: str) -> bool:
    """Return whether two times are equal. `3:00`, with no am or pm, matches both `3 am` and `3 pm`."""

    def parse(text: str) -> tuple[list[Fraction], list[Fraction]]:
        """Return [hour, minute, second] as written, and on the 24-hour clock."""
        hour, *rest = [*_parse_numbers(text), Fraction(0), Fraction(0)][:3]
        hour_24 = hour
        if "m" in text:
            hour_24 = hour % 12 + (12 if "p" in text else 0)
        return [hour, *rest], [hour_24, *rest]

    (first_written, first_24), (second_written, second_24) = parse(first), parse(second)
    both_have_am_or_pm = "m" in first and "m" in second
    return first_24 == second_24 or (first_written == second_written and not both_have_am_or_pm)


def _same_ratio(first: str, second: str) -> bool:
    left, right = _parse_numbers(first), _parse_numbers(second)
    if len(left) != len(right) or not (any(left) and any(right)):
        return left == right
    return [part / sum(left) for part in left] == [part / sum(right) for part in right]


def _same_range(first: str, second: str) -> bool:
    signed = rf"(?:(?<![\d ])-|(?<=to )-)?{_DECIMAL}"
    return _parse_numbers(first, signed) == _parse_numbers(second, signed)


# This also matches version and telephone numbers, which are likewise compared number by number.
DATE = Notation(
    rf"\d++(?P<mark>[-/.])\d++(?:(?P=mark)\d++)+(?:[ t]{_CLOCK})?"
    rf"|(?:{_MONTH} {_DAY}|{_DAY} (?:of )?{_MONTH})(?:,? \d{{4}})?",
    _same_date,
)
TIME = Notation(rf"{_CLOCK}(?:{_HALF_OF_DAY})?|\d{{1,2}}{_HALF_OF_DAY}", _same_time)
RANGE = Notation(rf"-?{_DECIMAL} to -?{_DECIMAL}|{_DECIMAL} ?- ?{_DECIMAL}", _same_range)
RATIO = Notation(rf"{_DECIMAL}(?:(?: ?: ?| to ){_DECIMAL})+", _same_ratio)

_SPACING = re.compile(r"(?:\s|\\[,;! ]|~)+")
_MARKUP = re.compile(r"\\(?:text|math|boxed|fbox)[a-z]*|\\[][()]|[{}$*]")
_DASH = re.compile(r"--|[\u2013\u2014]")
_BETWEEN = re.compile(rf"between (-?{_DECIMAL}) and")
_UNITS = r"(?: (?![abcxyz]+\b)[a-z]{2,})*\.?"  # in `1 - 2 ab` the letters are variables
_ON_THE_HOUR = re.compile(
    rf"(?<![\d:])(\d{{1,2}}):00(?![\d:])(?i:{_SPACE}{_allow_latex_text(_HALF_OF_DAY)})?"
)


def strip_markup(text: str) -> str:
    """Return the text in lower case and without LaTeX or Markdown, ready for matching dates and times."""
    text = _SPACING.sub(" ", _MARKUP.sub("", _DASH.sub("-", text.lower())))
    return _BETWEEN.sub(r"\1 to", text).strip()


def detect_notation(answer: str) -> tuple[Notation, str] | None:
    """If the whole answer is a date, time, range or ratio, return (which, its text without any unit).

    Otherwise return None. The four are tried in that order, so `1:15` is a time and not a ratio.
    """
    for notation in (DATE, TIME, RANGE, RATIO):
        if match := re.fullmatch(f"({notation.pattern}){_UNITS}", strip_markup(answer)):
            return notation, match[1]
    return None


def is_date_time_or_range(text: str) -> bool:
    """Return whether the text is clearly a date, a time such as `10:05`, or a range such as `10-20`.

    `20-2` may be a subtraction and `4:2` a division, so neither counts.
    """
    notation, value = detect_notation(text) or (None, "")
    if notation is RANGE:
        low, high = _parse_numbers(value)
        return low < high and " " not in value
    return (notation is TIME and ":0" in value) or (notation is DATE and bool(re.search(r"\d{4}", value)))


def simplify_whole_hours(text: str) -> str:
    """Rewrite each time on the hour as its number: `2:00 pm` becomes `2`."""
    return _ON_THE_HOUR.sub(r"\1", text)


def parse_whole_hour(time: str) -> str | None:
    """Return "2" for `2 pm` or `2:00`, and None for a time such as `2:30`."""
    match = re.fullmatch(rf"(\d+)(?::00)?(?:{_HALF_OF_DAY})?", time)
    return match and match[1]


def mask_times(prose: str) -> str:
    """Replace each clock time with the words "a time", because math-verify would read `2:30` as 2."""
    return re.sub(rf"(?<![\d.:]){_CLOCK}(?![\d:])", "a time", prose)
