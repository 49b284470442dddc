"""The memory of the processes that run users' code, as Linux reports it. Elsewhere it reads as 0."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path


def bytes_below(keeper: int) -> int:
    """The peak of the keeper's server, and what the processes that it has started hold now."""
    servers = _children(keeper)
    started = [pid for server in servers for pid in _below(server)]
    # Pss divides a page among the processes that share it, as forked ones do.
    shares = sum(_bytes(pid, "smaps_rollup", "\nPss:") for pid in started)
    return shares + sum(_bytes(server, "status", "VmHWM:") for server in servers)


def _below(pid: int) -> Iterator[int]:
    for child in _children(pid):
        yield child
        yield from _below(child)


def _children(pid: int) -> list[int]:
    children: list[int] = []
    with suppress(OSError):  # it may end at any moment
        for thread in Path(f"/proc/{pid}/task").iterdir():
            with suppress(OSError):
                children += map(int, (thread / "children").read_text().split())
    return children


def _bytes(pid: int, file: str, field: str) -> int:
    with suppress(OSError, IndexError):
        return int(Path(f"/proc/{pid}/{file}").read_text().partition(field)[2].split()[0]) * 1024
    return 0
