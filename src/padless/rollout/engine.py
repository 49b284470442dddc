"""What an engine is: ids in, ids and log-probs out. It knows nothing of rewards or environments."""

import hashlib
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from padless.batch import Tokens


def key_of(*parts: int) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), signed=True)


@dataclass(eq=False)
class Request:
    """One reply to sample. The engine fills in the fields that have defaults."""

    prompt: Tokens
    key: int  # a token's draw depends on this, its place in the reply and its logits, and on nothing else
    max_new_tokens: int
    temperature: float  # 0 is greedy
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    entropy: float = 0.0  # summed over `ids`
    ended: bool = False  # by a terminator or a stop string, not by `max_new_tokens`


class Vocabulary(Protocol):
    @property
    def stop_ids(self) -> frozenset[int]: ...

    def decode(self, ids: list[int]) -> str: ...


class Load(NamedTuple):
    """Upper bounds on a rollout, so that a small one takes little memory."""

    requests: int  # unfinished at one time
    longest: int  # tokens of a prompt and its reply
    later_turns: bool = True  # whether a request may go on from one that has finished


class Engine(Protocol):
    def serving(self, load: Load) -> AbstractContextManager[None]:
        """Collective. The weights stay as they are inside, and may change between two of these."""

    def submit(self, request: Request) -> None:
        """At any time while serving, in the middle of other replies too."""

    @property
    def busy(self) -> bool:
        """Whether a submitted request has not been returned yet."""

    def advance(self) -> list[Request]:
        """Decodes a few tokens, and returns the requests that have finished."""
