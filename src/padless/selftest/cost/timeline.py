"""Replays a rank's work on two resources, the GPU and its link, to find how long computation waits.

Each CUDA stream runs its work in order, and waits for another only where the traced code told it to.
Collectives take turns on the link in the order of issue, as on one NCCL communicator. The host takes no
time, so it is always ahead of the GPU except just after reading a tensor back.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass

from padless.selftest.cost.hardware import Collective, Hardware, Kernel
from padless.selftest.cost.totals import Cost, Total

DEFAULT_STREAM = 0


@dataclass(frozen=True)
class Record:
    event: Hashable


@dataclass(frozen=True)
class Wait:
    event: Hashable


class Sync:
    """The host waits for the stream."""


class Lap:
    """A boundary between the parts that are reported apart."""


Step = Kernel | Collective | Record | Wait | Sync | Lap


def replay(trace: Iterable[tuple[int, Step]], hardware: Hardware) -> list[Cost]:
    """The cost of each lap, from steps with their streams, in the order in which the host issued them."""
    laps = [Cost()]
    clocks: dict[int, float] = defaultdict(float)  # when each stream will have done its work so far
    events: dict[Hashable, float] = {}
    host = link_free = 0.0
    for stream, step in trace:
        cost, start = laps[-1], max(clocks[stream], host)
        end = start
        match step:
            case Kernel():
                seconds, key = hardware.kernel_seconds(step), (step.kind, step.name)
                total = Total(step.launches, step.bytes, step.flops, seconds)
                cost.kernels[key] = cost.kernels.get(key, Total()) + total
                # A side stream's kernel competes for the same memory bandwidth, so it is never free.
                clocks[DEFAULT_STREAM] += seconds
                if stream != DEFAULT_STREAM:
                    clocks[stream] = start + seconds
                continue
            case Collective():
                total = Total(1, step.bytes, 0, hardware.collective_seconds(step))
                cost.collectives[step.name] = cost.collectives.get(step.name, Total()) + total
                end = link_free = max(start, link_free) + total.seconds
            case Record():
                events[step.event] = start
            case Wait():
                end = max(start, events.get(step.event, 0.0))
            case Sync():
                host = start
                cost.syncs += 1
            case Lap():
                laps.append(Cost())
        if stream == DEFAULT_STREAM:
            cost.exposed_seconds += end - clocks[stream]
        clocks[stream] = end
    return laps
