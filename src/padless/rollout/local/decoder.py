"""What the engine asks of a decoder."""

from collections import deque
from typing import Protocol

from torch import Tensor

from padless.rollout.engine import Request


class Decoder(Protocol):
    """It decodes in bursts: `schedule`, then `logits` for each step, then `record`."""

    def schedule(self, waiting: deque[Request], stop_ids: frozenset[int]) -> tuple[list[Request], int]:
        """Takes requests from `waiting`, and may put some back. Returns the rows, and the number of steps.

        Once a row has drawn one of `stop_ids`, its logits need only be finite.
        """
        ...

    def logits(self, tokens: Tensor, step: int) -> Tensor:
        """Each row's latest token, `[rows]`, to fp32 `[rows, vocabulary]`."""
        ...

    def record(self, finished: list[Request]) -> None:
        """Every row's request has its new tokens now."""
