"""What an engine is: ids in, ids and log-probs out. It knows nothing of rewards or environments."""

import hashlib
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, TypeVar, runtime_checkable

from padless.batch import Tokens

T = TypeVar("T")


def derive_seed(*parts: int | str) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), signed=True)


class SamplingFilter(NamedTuple):
    """Which tokens may be drawn: the `top_k` likeliest, and of those the fewest that hold `top_p`."""

    top_k: int = 0  # 0 keeps all
    top_p: float = 1.0


NO_FILTER = SamplingFilter()


@dataclass(eq=False)
class Request:
    """One reply to sample. The engine fills in `ids` and the fields after it."""

    prompt: Tokens
    key: int  # a token's draw depends on this, its place in the reply and its logits, and on nothing else
    max_new_tokens: int
    temperature: float  # 0 is greedy
    truncation: SamplingFilter = NO_FILTER  # the log-probs and the entropy are those of what it leaves
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    entropy: float = 0.0  # summed over `ids`
    ended: bool = False  # by a terminator or a stop string, not by `max_new_tokens`
    version: int | None = None  # of the oldest weights that sampled a token, if they can change meanwhile


class Detokenizer(Protocol):
    @property
    def stop_ids(self) -> frozenset[int]: ...

    def decode(self, ids: list[int]) -> str: ...


class Workload(NamedTuple):
    """Upper bounds on a rollout, so that a small one takes little memory."""

    requests: int  # unfinished at one time
    longest: int  # tokens of a prompt and its reply
    later_turns: bool = True  # whether a request may go on from one that has finished


class Engine(Protocol):
    """It decodes on the caller's thread, from the weights in training."""

    def serving(self, load: Workload) -> AbstractContextManager[None]:
        """Collective. The weights stay as they are inside, and may change between two of these."""

    def submit(self, request: Request) -> None:
        """At any time while serving, in the middle of other replies too."""

    @property
    def busy(self) -> bool:
        """Whether a submitted request has not been returned yet."""

    def advance(self) -> list[Request]:
        """Decodes a few tokens, and returns the requests that have finished."""


# Fills in a request. Those with one group number have a prompt in common.
SampleFn = Callable[[Request, int], Awaitable[None]]


@runtime_checkable
class RemoteEngine(Protocol):
    """It has weights of its own, so it can go on while training runs."""

    def start(self, play: Callable[[SampleFn], Coroutine[Any, Any, T]]) -> Future[T]:
        """Collective. Runs `play` on another thread, sampling from the present weights or later ones."""

    def wait(self, future: Future[T]) -> T:
        """Collective."""

    def step_of(self, version: int) -> int:
        """After how many steps a request's version was last the policy."""
