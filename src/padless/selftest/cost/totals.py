"""Counted work, added up by kind and by operator."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from padless.selftest.cost.hardware import Kind

Key = TypeVar("Key")


@dataclass(frozen=True)
class Total:
    launches: int = 0
    bytes: int = 0
    flops: int = 0
    seconds: float = 0.0

    def __add__(self, other: "Total") -> "Total":
        return Total(
            self.launches + other.launches,
            self.bytes + other.bytes,
            self.flops + other.flops,
            self.seconds + other.seconds,
        )


@dataclass
class Cost:
    """One rank's work. Its launches, bytes and FLOPs are the kernels'; collectives are listed apart."""

    kernels: dict[tuple[Kind, str], Total] = field(default_factory=dict)  # by kind and operator
    collectives: dict[str, Total] = field(default_factory=dict)
    exposed_seconds: float = 0.0  # for which computation waits for collectives
    syncs: int = 0  # times that the host reads a tensor back, and so waits for the GPU

    @property
    def compute(self) -> Total:
        return sum(self.kernels.values(), Total())

    @property
    def seconds(self) -> float:
        return self.compute.seconds + self.exposed_seconds

    @property
    def by_kind(self) -> dict[Kind, Total]:
        return _add_up((kind, total) for (kind, _), total in self.kernels.items())

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(
            _add_up([*self.kernels.items(), *other.kernels.items()]),
            _add_up([*self.collectives.items(), *other.collectives.items()]),
            self.exposed_seconds + other.exposed_seconds,
            self.syncs + other.syncs,
        )

    def table(self, top: int = 8) -> str:
        """A profile: each kind of kernel with its `top` slowest operators, then the collectives."""
        lines = [f"{'':60}{'launches':>9}{'GB':>10}{'TFLOP':>10}{'ms':>10}"]
        for kind, total in _slowest_first(self.by_kind):
            operators = {name: each for (of, name), each in self.kernels.items() if of == kind}
            lines.append(_line(kind, total))
            lines += [_line(f"  {name}", each) for name, each in _slowest_first(operators)[:top]]
        lines.append(_line("all kernels", self.compute))
        if self.collectives:
            lines += [_line(name, total) for name, total in _slowest_first(self.collectives)]
            lines.append(f"{'waiting for collectives':89}{self.exposed_seconds * 1e3:10.2f}")
        return "\n".join(lines)


def slowest_rank_seconds(laps_by_rank: Iterable[Sequence[Cost]]) -> float:
    """The time of ranks that wait for each other in every lap, as under FSDP they do in every pass."""
    return sum(max(cost.seconds for cost in lap) for lap in zip(*laps_by_rank, strict=True))


def _add_up(totals: Iterable[tuple[Key, Total]]) -> dict[Key, Total]:
    sums: dict[Key, Total] = {}
    for key, total in totals:
        sums[key] = sums.get(key, Total()) + total
    return sums


def _slowest_first(totals: dict[Key, Total]) -> list[tuple[Key, Total]]:
    return sorted(totals.items(), key=lambda item: -item[1].seconds)


def _line(name: str, total: Total) -> str:
    figures = total.bytes / 1e9, total.flops / 1e12, total.seconds * 1e3
    return f"{name:60.60}{total.launches:9,}" + "".join(f"{figure:10.2f}" for figure in figures)
