"""Which tokens each page of the cache holds. Plain Python: the keys and values are in `cache.py`.

Pages form a tree. A child may start at any token of its parent, so sequences that part ways in the middle
of a page share it, and nothing is ever copied to be shared.
"""

from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field

from padless.layout.trie import MIN_SHARED


@dataclass(eq=False, repr=False)
class KVCacheBlock:
    index: int  # where it lies in the cache
    start: int = 0  # the position of its first token
    parent: "KVCacheBlock | None" = None
    tokens: list[int] = field(default_factory=list)
    children: dict[int, dict[int, list["KVCacheBlock"]]] = field(
        default_factory=dict
    )  # by start and first token
    readers: int = 0  # running requests
    writer: "BlockTable | None" = None  # the one that may add tokens
    snapshots: set[int] = field(default_factory=set)  # the lengths at which a recurrent state is kept

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)


@dataclass(eq=False)
class BlockTable:
    """The pages of one sequence. It reads each up to the start of the next."""

    pages: list[KVCacheBlock]
    length: int  # of what is cached
    room: int  # the length that it can reach without another page

    def spans(self, length: int) -> Iterator[tuple[KVCacheBlock, int]]:
        """The pages of the first `length` tokens, and how many of those each holds."""
        ends = [*(page.start for page in self.pages[1:]), length]
        for page, end in zip(self.pages, ends):
            if page.start < length:
                yield page, min(end, length) - page.start


class BlockManager:
    def __init__(self, count: int, page_size: int) -> None:
        self.count, self.page_size = count, page_size
        self.pages: list[KVCacheBlock] = []  # by index: those that have been used so far
        self._root = KVCacheBlock(-1)
        self._free: list[KVCacheBlock] = []
        self._history = OrderedDict[
            KVCacheBlock, None
        ]()  # read by no request; the least recently used comes first

    @property
    def available(self) -> int:
        return self.count - len(self.pages) + len(self._free) + len(self._history)

    def longest_start(self, ids: list[int]) -> BlockTable:
        """As much of the start of `ids` as is cached. `hold` it before any page is taken."""
        best, length, extensible = self._root, 0, False
        matches = [(self._root, 0)]  # a page, and the position up to which it agrees with `ids`
        while matches:
            page, end = matches.pop()
            open_ended = end == page.end and not page.writer
            worth_a_read = end - page.start >= min(MIN_SHARED, len(page.tokens)) or page.snapshots
            if worth_a_read and (end, open_ended) > (length, extensible):
                best, length, extensible = page, end, open_ended
            for start, by_token in page.children.items():
                if start <= min(end, len(ids) - 1):
                    for child in by_token.get(ids[start], ()):
                        matches.append((child, start + _in_common(child.tokens, ids[start : child.end])))
        pages = []
        while best.parent:
            pages.append(best)
            best = best.parent
        return BlockTable(
            pages[::-1], length, pages[0].start + self.page_size if pages and extensible else length
        )

    def cost(self, path: BlockTable, length: int) -> int:
        """How many of the available pages it takes to hold the path, and to make room for `length` tokens."""
        return sum(not page.readers for page in path.pages) + self.missing(path, length)

    def missing(self, path: BlockTable, length: int) -> int:
        return max(0, -(-(length - path.room) // self.page_size))

    def hold(self, path: BlockTable) -> None:
        for page in path.pages:
            page.readers += 1
            self._history.pop(page, None)
        if path.room > path.length:
            path.pages[-1].writer = path

    def reserve(self, path: BlockTable, length: int) -> None:
        while path.room < length:
            parent, index = path.pages[-1] if path.pages else self._root, self._take()
            self.pages[index] = KVCacheBlock(index, path.room, parent, readers=1, writer=path)
            path.pages.append(self.pages[index])
            path.room += self.page_size

    def append(self, path: BlockTable, tokens: list[int]) -> None:
        """Into room that was reserved. Later requests can start with these from now on."""
        first, path.length = path.length, path.length + len(tokens)
        for page in reversed(path.pages):
            if page.writer is not path or page.start + self.page_size <= first:
                break
            if new := tokens[page.end - first : page.start + self.page_size - first]:
                if not page.tokens:
                    _siblings(page, new[0]).append(page)
                page.tokens += new

    def release(self, path: BlockTable) -> None:
        for page in reversed(path.pages):  # so that a page is never evicted before its children
            page.readers -= 1
            if page.writer is path:
                page.writer = None
            if not page.tokens:
                self._free.append(page)
            elif not page.readers:
                self._history[page] = None

    def move_into(self, pages: list[KVCacheBlock], indices: range) -> list[tuple[int, int]]:
        """Swaps these pages with others, until all lie there. Returns the swaps for the cache to make."""
        members, swaps = set(pages), []
        others = (page for page in self.pages[indices.start : indices.stop] if page not in members)
        for page, other in zip([page for page in pages if page.index not in indices], others):
            page.index, other.index = other.index, page.index
            self.pages[page.index], self.pages[other.index] = page, other
            if page.tokens or other.tokens:
                swaps.append((page.index, other.index))
        return swaps

    def _take(self) -> int:
        if self._free:
            return self._free.pop().index
        if len(self.pages) < self.count:
            self.pages.append(KVCacheBlock(len(self.pages)))
            return self.pages[-1].index
        page, _ = self._history.popitem(last=False)
        _siblings(page, page.tokens[0]).remove(page)
        return page.index


def _siblings(page: KVCacheBlock, first_token: int) -> list[KVCacheBlock]:
    assert page.parent
    return page.parent.children.setdefault(page.start, {}).setdefault(first_token, [])


def _in_common(cached: list[int], ids: list[int]) -> int:
    if cached == ids:
        return len(ids)
    return next((place for place, (a, b) in enumerate(zip(cached, ids)) if a != b), len(ids))
