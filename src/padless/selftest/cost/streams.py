"""CUDA's streams and events for the meta device. They write FSDP's waits into the active counter."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count

from padless.selftest.cost.counter import active_counter
from padless.selftest.cost.timeline import DEFAULT_STREAM, Record, Step, Sync, Wait

_stream_ids = count(DEFAULT_STREAM + 1)


def _add(step: Step, stream: "MetaStream | None") -> None:
    if counter := active_counter():
        counter.add(step, stream.id if stream else None)


class MetaEvent:
    def record(self, stream: "MetaStream | None" = None) -> None:
        _add(Record(self), stream)

    def wait(self, stream: "MetaStream | None" = None) -> None:
        _add(Wait(self), stream)

    def synchronize(self) -> None:
        idle = MetaStream()
        self.wait(idle)
        _add(Sync(), idle)


class MetaStream:
    def __init__(self, priority: int = 0, id: int | None = None) -> None:
        self.id = next(_stream_ids) if id is None else id

    def record_event(self) -> MetaEvent:
        event = MetaEvent()
        event.record(self)
        return event

    def wait_event(self, event: MetaEvent) -> None:
        event.wait(self)

    def wait_stream(self, stream: "MetaStream") -> None:
        self.wait_event(stream.record_event())


class MetaDeviceModule:
    """What FSDP uses of `torch.cuda`. It looks for this as `torch.meta`."""

    Stream, Event = MetaStream, MetaEvent

    def is_available(self) -> bool:
        return True

    def current_device(self) -> int:
        return 0

    def current_stream(self) -> MetaStream:
        counter = active_counter()
        return MetaStream(id=counter.stream if counter else DEFAULT_STREAM)

    @contextmanager
    def stream(self, stream: MetaStream) -> Iterator[None]:
        if (counter := active_counter()) is None:
            yield
            return
        before, counter.stream = counter.stream, stream.id
        try:
            yield
        finally:
            counter.stream = before
