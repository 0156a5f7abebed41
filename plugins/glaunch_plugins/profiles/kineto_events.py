"""The few fields of a Kineto event that are decoded. Its arguments stay bytes until they are needed."""

from bisect import bisect_right
from collections.abc import Iterable
from typing import Any, TypeVar

import msgspec

T = TypeVar("T")
NO_DURATION = float("-inf")
"""Of flows, instants and metadata."""


class Event(msgspec.Struct, gc=False):
    cat: str = ""
    name: str = ""
    ts: float = 0.0
    dur: float = NO_DURATION
    pid: int | str | None = None
    tid: int | str | None = None
    args: msgspec.Raw = msgspec.Raw(b"{}")


class Link(msgspec.Struct, gc=False):
    """Of a device's event. `correlation` ties it to its launch."""

    correlation: int | None = None
    stream: int | str | None = None
    bytes: int | None = None
    gb_per_s: float | str | None = msgspec.field(default=None, name="memory bandwidth (GB/s)")


def decoded(events: Iterable[Event], shape: type[T]) -> list[T]:
    """Some of their arguments. Decoding them all at once is quickest."""
    listed: Any = list
    found: list[T] = msgspec.json.decode(
        b"[%s]" % b",".join([event.args for event in events]), type=listed[shape]
    )
    return found


def arguments(event: Event | None) -> dict[str, Any]:
    return (event and msgspec.json.decode(event.args)) or {}


class Steps:
    def __init__(self, events_in_order: Iterable[Event], unfinished: int | None) -> None:
        labelled = ((event, event.name.removeprefix("ProfilerStep#")) for event in events_in_order)
        marks = [
            (event, int(number))
            for event, number in labelled
            if number.isdecimal() and int(number) != unfinished
        ]
        self.rows = [(number, event.ts, event.dur) for event, number in marks]
        self._starts = [event.ts for event, _ in marks]
        self._end = marks[-1][0].ts + marks[-1][0].dur if marks else 0.0

    def at(self, time: float) -> int | None:
        index = bisect_right(self._starts, time)
        return self.rows[index - 1][0] if index and time <= self._end else None

    def holds(self, time: float) -> bool:
        return not self.rows or self._starts[0] <= time <= self._end

    def within(self, events: list[Event]) -> list[Event]:
        """All of them, if no steps are marked."""
        if not self.rows:
            return events
        start, end = self._starts[0], self._end
        return [event for event in events if start <= event.ts <= end]
