"""Choosing a part of a run's output, with glaunch's own messages among it."""

from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from glaunch import messages
from glaunch.runs.log_reader import LogChunk

OWN = "glaunch"
"""The stream of a chunk that is one of glaunch's messages. It has no rank."""
_LINES_TO_SPARE, _MOST_CHUNKS = 1000, 100_000


def with_messages(
    chunks: Iterator[LogChunk], say_now: Callable[[LogChunk], None] | None = None
) -> Iterator[LogChunk]:
    """What is said while the chunks are read comes among them, unless `say_now` takes it as it is said."""
    said: deque[LogChunk] = deque()
    attempt = 0

    def take(text: str) -> None:
        data = messages.uncoloured(text).encode(errors="backslashreplace")
        (say_now or said.append)(
            LogChunk(rank=-1, stream=OWN, data=data, attempt=attempt, time=messages.said_at)
        )

    while True:
        with messages.routed_to(take):
            chunk = next(chunks, None)
        while said:
            yield said.popleft()
        if chunk is None:
            return
        attempt = chunk.attempt
        yield chunk


def since(chunks: Iterable[LogChunk], moment: float) -> Iterator[LogChunk]:
    """A line that began earlier comes in part. What has no time stays, unless it is a message among earlier ones."""
    last = None
    for chunk in chunks:
        last = chunk.time or (last if chunk.stream == OWN else None)
        if last is None or last >= moment:
            yield chunk


def last_lines(chunks: Iterable[LogChunk], count: int) -> list[LogChunk]:
    """Of all streams together. A line that is still unfinished counts too."""
    kept: deque[tuple[LogChunk, int]] = deque()
    lines = 0
    for chunk in chunks:
        kept.append((chunk, ends := chunk.data.count(b"\n")))
        lines += ends
        # More than is shown, since a line's start may be in an earlier chunk.
        while lines - kept[0][1] > count + _LINES_TO_SPARE or len(kept) > _MOST_CHUNKS + 4 * count:
            lines -= kept.popleft()[1]
    return list(whole_lines(chunk for chunk, _ in kept))[-count:] if count else []


def whole_lines(chunks: Iterable[LogChunk]) -> Iterator[LogChunk]:
    """One for each line, with the time of its start. A gap follows the line that it cut short, and has no data."""
    unfinished: dict[tuple[int, int, str], tuple[LogChunk, bytearray]] = {}
    for chunk in chunks:
        key = chunk.attempt, chunk.rank, chunk.stream
        first, start = unfinished.pop(key, (chunk, bytearray()))
        *lines, rest = chunk.data.split(b"\n")
        for line in lines:
            yield replace(first, data=bytes(start + line) + b"\n", is_gap=False)
            first, start = chunk, bytearray()
        start += rest
        if start:
            unfinished[key] = first, start
        if chunk.is_gap:
            yield replace(chunk, data=b"")
    yield from (replace(first, data=bytes(start)) for first, start in unfinished.values())


class Seen:
    """How much of each stream a first reading has given, so that a second can go on from there."""

    def __init__(self) -> None:
        self._sizes: Counter[tuple[int, int, str]] = Counter()

    def count(self, chunks: Iterable[LogChunk]) -> Iterator[LogChunk]:
        for chunk in chunks:
            self._sizes[_key(chunk)] += len(chunk.data)
            yield chunk

    def rest_of(self, chunk: LogChunk) -> LogChunk | None:
        known = self._sizes[key := _key(chunk)]
        self._sizes[key] = max(known - len(chunk.data), 0)
        return replace(chunk, data=chunk.data[known:]) if known < len(chunk.data) else None


def _key(chunk: LogChunk) -> tuple[int, int, str]:
    return 0 if chunk.stream == OWN else chunk.attempt, chunk.rank, chunk.stream
