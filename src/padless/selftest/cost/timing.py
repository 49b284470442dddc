"""Turns a trace of one rank's kernels and collectives into totals and an estimated time.

The trace is replayed on two resources, the GPU and its interconnect. Each CUDA stream runs its kernels in
order, and waits for another stream only where the traced code told it to. Collectives take turns on the
interconnect in the order of issue, as on one NCCL communicator. By default the host takes no time, so it is
always ahead of the GPU except just after it has read a tensor back.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal, TypeVar

Kind = Literal["matmul", "attention", "fused", "eager", "optimizer"]
Key = TypeVar("Key")
DEFAULT_STREAM = 0


@dataclass(frozen=True)
class Kernel:
    """The launches, memory traffic and FLOPs of one eager operator, or of one kernel that Inductor fused."""

    kind: Kind
    name: str
    bytes: int
    flops: int = 0
    launches: int = 1
    part: str = ""  # of the traced code, such as "sampling", for totals by part


@dataclass(frozen=True)
class GraphCapture:
    """The capture of a CUDA graph. The GPU idles while the host records the kernels and builds the graph."""

    launches: int


@dataclass(frozen=True)
class GraphReplay:
    """One replay of a CUDA graph, which the host launches as if it were a single kernel."""

    kernels: tuple[tuple[Kernel, int], ...]  # each distinct kernel, and how often it runs


@dataclass(frozen=True)
class Collective:
    """One collective operation, such as an all-gather."""

    name: str
    bytes: int  # of the whole tensor, not of one rank's shard
    ranks: int


@dataclass(frozen=True)
class Hardware:
    """A GPU's bandwidths, FLOP rate and overheads, by default an H100's.

    The rates are what large kernels reach, not the data sheet's peaks.
    """

    memory_bytes_per_s: float = 2.8e12
    matmul_flops_per_s: float = 650e12
    launch_seconds: float = 2e-6
    host_launch_seconds: float = 0.0  # the host's time for each launch, during which the GPU can work
    flash2_flops_per_s: tuple[float, float] = (250e12, 210e12)  # forward, backward
    flash3_flops_per_s: tuple[float, float] = (420e12, 350e12)
    nvlink_bytes_per_s: float = 350e9
    pcie_bytes_per_s: float = 20e9
    flash_attention: Literal[2, 3] = 2
    link: Literal["nvlink", "pcie"] = "nvlink"

    def kernel_seconds(self, kernel: Kernel) -> float:
        """Return a kernel's time by the roofline model: its memory or compute time, whichever is longer.

        The overhead of its launches is added to that.
        """
        rate = self.matmul_flops_per_s
        if kernel.kind == "attention":
            forward, backward = {2: self.flash2_flops_per_s, 3: self.flash3_flops_per_s}[self.flash_attention]
            rate = backward if kernel.name.endswith("backward") else forward
        busy = max(kernel.bytes / self.memory_bytes_per_s, kernel.flops / rate)
        return busy + kernel.launches * self.launch_seconds

    def collective_seconds(self, collective: Collective) -> float:
        """Return a collective's time on a ring.

        A rank receives every shard but its own, and an all-reduce goes around the ring twice.
        """
        rounds = 2 if collective.name == "all_reduce" else 1
        received = rounds * collective.bytes * (collective.ranks - 1) / collective.ranks
        rate = {"nvlink": self.nvlink_bytes_per_s, "pcie": self.pcie_bytes_per_s}[self.link]
        return received / rate + self.launch_seconds


H100 = Hardware()


@dataclass(frozen=True)
class WorkTotal:
    """The summed launches, bytes transferred, FLOPs and time of some kernels or collectives."""

    launches: int = 0
    bytes: int = 0
    flops: int = 0
    seconds: float = 0.0

    def __add__(self, other: "WorkTotal") -> "WorkTotal":
        return WorkTotal(
            self.launches + other.launches,
            self.bytes + other.bytes,
            self.flops + other.flops,
            self.seconds + other.seconds,
        )


@dataclass
class Cost:
    """One rank's launches, bytes transferred, FLOPs and estimated time, by kernel and by collective."""

    kernels: dict[tuple[Kind, str], WorkTotal] = field(default_factory=dict)  # by kind and operator
    collectives: dict[str, WorkTotal] = field(default_factory=dict)
    exposed_seconds: float = 0.0  # the time that computation spends waiting for collectives
    idle_seconds: float = 0.0  # the time that the GPU spends waiting for the host's launches
    parts: dict[str, WorkTotal] = field(default_factory=dict)  # by `Kernel.part`, with their idle time
    syncs: int = 0  # times that the host reads a tensor back, and so waits for the GPU

    @property
    def compute(self) -> WorkTotal:
        """The launches, memory traffic, FLOPs and time of all kernels together, without collectives."""
        return sum(self.kernels.values(), WorkTotal())

    @property
    def seconds(self) -> float:
        return self.compute.seconds + self.exposed_seconds + self.idle_seconds

    @property
    def by_kind(self) -> dict[Kind, WorkTotal]:
        return _sum_by_key((kind, total) for (kind, _), total in self.kernels.items())

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(
            _sum_by_key([*self.kernels.items(), *other.kernels.items()]),
            _sum_by_key([*self.collectives.items(), *other.collectives.items()]),
            self.exposed_seconds + other.exposed_seconds,
            self.idle_seconds + other.idle_seconds,
            _sum_by_key([*self.parts.items(), *other.parts.items()]),
            self.syncs + other.syncs,
        )

    def table(self, top: int = 8) -> str:
        """Format a profile: each kind of kernel with its `top` slowest operators, then the collectives."""
        lines = [f"{'':60}{'launches':>9}{'GB':>10}{'TFLOP':>10}{'ms':>10}"]
        for kind, total in _slowest_first(self.by_kind):
            operators = {name: total for (op_kind, name), total in self.kernels.items() if op_kind == kind}
            lines.append(_format_row(kind, total))
            lines += [_format_row(f"  {name}", work) for name, work in _slowest_first(operators)[:top]]
        lines.append(_format_row("all kernels", self.compute))
        lines += [_format_row(f"in {part}", total) for part, total in _slowest_first(self.parts) if part]
        if self.idle_seconds:
            lines.append(f"{'waiting for the host':89}{self.idle_seconds * 1e3:10.2f}")
        if self.collectives:
            lines += [_format_row(name, total) for name, total in _slowest_first(self.collectives)]
            lines.append(f"{'waiting for collectives':89}{self.exposed_seconds * 1e3:10.2f}")
        return "\n".join(lines)


def slowest_rank_seconds(laps_by_rank: Iterable[Sequence[Cost]]) -> float:
    """Return the total time of a run whose ranks wait for the slowest one after each part of the run.

    `laps_by_rank[rank][i]` is that rank's cost of part `i`. Under FSDP each microbatch is such a part.
    """
    return sum(max(cost.seconds for cost in lap) for lap in zip(*laps_by_rank, strict=True))


def _sum_by_key(totals: Iterable[tuple[Key, WorkTotal]]) -> dict[Key, WorkTotal]:
    sums: dict[Key, WorkTotal] = {}
    for key, total in totals:
        _add_to(sums, key, total)
    return sums


def _add_to(sums: dict[Key, WorkTotal], key: Key, total: WorkTotal) -> None:
    sums[key] = sums[key] + total if key in sums else total


def _slowest_first(totals: dict[Key, WorkTotal]) -> list[tuple[Key, WorkTotal]]:
    return sorted(totals.items(), key=lambda item: -item[1].seconds)


def _format_row(name: str, total: WorkTotal) -> str:
    numbers = total.bytes / 1e9, total.flops / 1e12, total.seconds * 1e3
    return f"{name:60.60}{total.launches:9,}" + "".join(f"{number:10.2f}" for number in numbers)


@dataclass(frozen=True)
class Record:
    """A stream records a CUDA event."""

    event: Hashable


@dataclass(frozen=True)
class Wait:
    """A stream waits for a CUDA event."""

    event: Hashable


class Sync:
    """The host waits for a stream to finish."""


class Lap:
    """A marker that divides a trace into parts ("laps"), whose costs are reported separately."""


TraceEntry = Kernel | GraphCapture | GraphReplay | Collective | Record | Wait | Sync | Lap


def replay(trace: Iterable[tuple[int, TraceEntry]], hardware: Hardware) -> list[Cost]:
    """Simulate a trace on `hardware`, and return the cost of each part between its `Lap` markers.

    `trace` has (stream, entry) pairs in the order in which the host issued them.
    """
    laps = [Cost()]
    clocks: dict[int, float] = defaultdict(float)  # when each stream finishes the work issued so far
    events: dict[Hashable, float] = {}
    host = link_free = 0.0

    def launch(launches: int, part: str) -> None:
        """Advance the host's clock, and let the GPU wait if it has run out of work."""
        nonlocal host
        host += launches * hardware.host_launch_seconds
        if (idle := host - clocks[DEFAULT_STREAM]) > 0:
            clocks[DEFAULT_STREAM] = host
            laps[-1].idle_seconds += idle
            _add_to(laps[-1].parts, part, WorkTotal(seconds=idle))

    def run(kernel: Kernel, times: int = 1) -> float:
        seconds = times * hardware.kernel_seconds(kernel)
        total = WorkTotal(times * kernel.launches, times * kernel.bytes, times * kernel.flops, seconds)
        _add_to(laps[-1].kernels, (kernel.kind, kernel.name), total)
        _add_to(laps[-1].parts, kernel.part, total)
        # A kernel on a side stream competes for memory bandwidth, so it delays the default stream too.
        clocks[DEFAULT_STREAM] += seconds
        return seconds

    for stream, entry in trace:
        cost, start = laps[-1], max(clocks[stream], host)
        end = start
        match entry:
            case Kernel():
                launch(entry.launches, entry.part)
                seconds = run(entry)
                if stream != DEFAULT_STREAM:
                    clocks[stream] = start + seconds
                continue
            case GraphCapture():
                host = start
                launch(2 * entry.launches, "captures")
                continue
            case GraphReplay():
                launch(1, "blocks")
                for kernel, times in entry.kernels:
                    run(kernel, times)
                continue
            case Collective():
                total = WorkTotal(1, entry.bytes, 0, hardware.collective_seconds(entry))
                _add_to(cost.collectives, entry.name, total)
                end = link_free = max(start, link_free) + total.seconds
            case Record():
                events[entry.event] = start
            case Wait():
                end = max(start, events.get(entry.event, 0.0))
            case Sync():
                host = start
                cost.syncs += 1
            case Lap():
                laps.append(Cost())
        if stream == DEFAULT_STREAM:
            cost.exposed_seconds += end - clocks[stream]
        clocks[stream] = end
    return laps
