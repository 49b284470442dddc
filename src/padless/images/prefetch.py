"""Decodes and preprocesses images on threads, a few ahead of the vision tower."""

from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from typing import Generic, TypeVar

T = TypeVar("T")

THREADS = 4  # PIL and NumPy release the GIL
AHEAD = 8  # the most images that are held as pixels. One that is cut into tiles can take 100 MB


class Prefetcher(Generic[T]):
    """Gives `load(key)` for an image's key. For the keys that it expects, that has begun on a thread."""

    def __init__(self, load: Callable[[int], T]) -> None:
        self._load, self._threads = load, ThreadPoolExecutor(THREADS, "padless-images")
        self._expected: dict[int, None] = {}
        self.started: dict[int, Future[T]] = {}

    def expect(self, keys: Iterable[int]) -> None:
        """Name the images that will be asked for next, in order, in place of those named before."""
        self._expected = dict.fromkeys(keys)
        self._start_next()

    def __call__(self, key: int) -> T:
        future = self.started.pop(key, None)
        self._expected.pop(key, None)
        self._start_next()
        return future.result() if future else self._load(key)

    def _start_next(self) -> None:
        started, upcoming = self.started, islice(self._expected, AHEAD)
        self.started = {
            key: started.pop(key) if key in started else self._threads.submit(self._load, key)
            for key in upcoming
        }
        for unwanted in started.values():
            unwanted.cancel()
