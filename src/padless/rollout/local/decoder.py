"""What the scheduler asks of a decoder."""

from collections import deque
from dataclasses import dataclass, field
from typing import Protocol

from torch import Tensor

from padless.batch import Tokens


@dataclass(eq=False)
class Row:
    """One completion, from waiting to finished."""

    prompt: Tokens
    group: int  # rows of a group have one prompt
    sample: int
    key: int
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    entropy: float = 0.0  # summed over `ids`
    ended: bool = False  # by a terminator, not by the length limit


class Decoder(Protocol):
    rows: list[Row]  # those being decoded, in the order of the tensors' rows
    burst: int  # how many tokens to decode between two looks at them

    def admit(self, waiting: deque[Row]) -> None:
        """Move rows from the front of `waiting` to the end of `rows`, as far as there is room."""

    def logits(self, tokens: Tensor, ages: Tensor, oldest: int) -> Tensor:
        """Each row's latest token and how many it has generated, `[n]` each, to fp32 `[n, vocabulary]`."""
        ...

    def keep(self, places: list[int]) -> None:
        """Go on with these of `rows`, in this order."""


def close_gaps(kept: list[bool]) -> list[int]:
    """The kept places, with the last of them in the gaps, so that few have to move in a cache."""
    count = sum(kept)
    movers = (place for place in range(count, len(kept)) if kept[place])
    return [place if kept[place] else next(movers) for place in range(count)]
