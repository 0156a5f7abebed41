"""The few fields of a Kineto event that are decoded. Its arguments stay bytes until they are needed."""

from bisect import bisect_right
from collections.abc import Iterable
from typing import Any

import msgspec


class Event(msgspec.Struct, gc=False):
    ph: str = ""
    cat: str = ""
    name: str = ""
    ts: float = 0.0
    dur: float = 0.0
    pid: int | str | None = None
    tid: int | str | None = None
    args: msgspec.Raw = msgspec.Raw(b"{}")


class _Link(msgspec.Struct, gc=False):
    correlation: int | None = None


def correlations(events: Iterable[Event]) -> list[int | None]:
    """What ties each device event to its launch. Decoding them all at once is quickest."""
    links = msgspec.json.decode(b"[%s]" % b",".join([event.args for event in events]), type=list[_Link])
    return [link.correlation for link in links]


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
        self.durations = [(number, event.dur) for event, number in marks]
        self._starts = [event.ts for event, _ in marks]
        self._end = marks[-1][0].ts + marks[-1][0].dur if marks else 0.0

    def at(self, time: float) -> int | None:
        index = bisect_right(self._starts, time)
        return self.durations[index - 1][0] if index and time <= self._end else None
