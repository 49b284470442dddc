"""The interface of an inference engine: token ids go in, token ids and log-probs come out.

An engine knows nothing of rewards or environments.
"""

import hashlib
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, Protocol, TypeVar, runtime_checkable

from padless.batch import Tokens
from padless.images.identity import has_images

T = TypeVar("T")


def derive_seed(*parts: int | str) -> int:
    """Hash `parts` into a signed 64-bit seed that is the same in every process."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), signed=True)


class SamplingFilter(NamedTuple):
    """Top-k and top-p filtering: keep the `top_k` likeliest tokens, then the fewest that reach `top_p`."""

    top_k: int = 0  # 0 keeps all
    top_p: float = 1.0


NO_FILTER = SamplingFilter()


@dataclass(eq=False)
class Request:
    """A prompt and its sampling settings. The engine adds the sampled tokens, log-probs and entropy."""

    prompt: Tokens  # an image's tokens have negative ids, as `images/identity.py` defines them
    seed: int  # a sampled token depends only on this, its position in the completion and its logits
    max_new_tokens: int
    temperature: float  # 0 is greedy
    sampling_filter: SamplingFilter = NO_FILTER  # `logprobs` and `entropy` are of the filtered distribution
    stop: tuple[str, ...] = ()  # stop strings of this request alone, besides `rollout.stop`
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    entropy: float = 0.0  # summed over `ids`
    ended: bool = False  # by a stop token or a stop string, not by `max_new_tokens`
    weight_version: int | None = None  # from a remote engine: the oldest that sampled any of `ids`

    @property
    def last_token(self) -> int:
        """The token that the next decode step is fed. It is negative if it ends the prompt's last image."""
        return self.ids[-1] if self.ids else int(self.prompt[-1])

    @cached_property
    def has_images(self) -> bool:
        return has_images(self.prompt)


class Detokenizer(Protocol):
    """The part of a tokenizer that an engine needs to find stop tokens and stop strings."""

    @property
    def stop_ids(self) -> frozenset[int]: ...

    def decode(self, ids: list[int]) -> str: ...


class Workload(NamedTuple):
    """Upper bounds on the number and length of one generation batch's requests, to size the KV cache."""

    max_requests: int  # unfinished at one time
    max_length: int  # tokens of a prompt and its completion
    multi_turn: bool = True  # whether a prompt may continue the text of a finished request


class Engine(Protocol):
    """An engine that decodes on the caller's thread, with the weights that are being trained."""

    def session(self, workload: Workload) -> AbstractContextManager[None]:
        """Open the engine to generate one batch of episodes, during which the weights must not change.

        All ranks must call it.
        """

    def add_request(self, request: Request) -> None:
        """Queue a request. Call it at any time inside `session`, even while other requests are decoding."""

    @property
    def has_unfinished_requests(self) -> bool:
        """Whether any request was added that `step` has not returned yet."""

    def step(self) -> list[Request]:
        """Decode a few tokens for the running requests, and return those that have finished."""


# Samples a completion into a request. The integer is the same for all requests of one prompt.
SampleFn = Callable[[Request, int], Awaitable[None]]


@runtime_checkable
class RemoteEngine(Protocol):
    """An engine with its own copy of the weights, which can therefore generate while training runs."""

    def start(self, run_episodes: Callable[[SampleFn], Coroutine[Any, Any, T]]) -> Future[T]:
        """Start `run_episodes` on another thread, and pass it a function that samples completions.

        The completions come from the current weights or newer ones. All ranks must call it.
        """

    def wait(self, future: Future[T]) -> T:
        """Return the result of a future from `start`, once it is done on every rank. All must call it."""

    def version_to_step(self, weight_version: int) -> int:
        """Return the latest training step after which the policy had this version of its weights."""
