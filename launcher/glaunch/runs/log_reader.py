"""Reading the logs in a record, also while they grow and rotate."""

import os
import time
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass

from glaunch import messages
from glaunch.errors import UsageError
from glaunch.runs.log_parts import STREAMS, part_name, part_numbers
from glaunch.runs.run import Run, stored, stored_plan
from glaunch.runs.storage import DAMAGED

_CHUNK = 1 << 20
_QUICKEST_LOOK, _SLOWEST_LOOK = 0.02, 0.25


@dataclass(frozen=True, kw_only=True)
class LogChunk:
    """Some of one worker's output. It may begin or end in the middle of a line."""

    rank: int
    stream: str
    """`stdout` or `stderr`."""
    data: bytes
    attempt: int = 0


class _Cursor:
    def __init__(self, folder: str, attempt: int, rank: int, stream: str) -> None:
        self._folder, self._attempt, self._rank, self._stream = folder, attempt, rank, stream
        self._part = self._offset = 0

    def new_chunks(self) -> Iterator[LogChunk]:
        try:
            # Listed before reading: a part that has a successor is complete.
            parts = [n for n in part_numbers(self._stream, os.listdir(self._folder)) if n >= self._part]
        except OSError:
            return
        for part in parts:
            if part > self._part + 1:
                messages.note(
                    f"some of the {self._stream} of rank {self._rank} was dropped here (--log-size)."
                )
            if part != self._part:
                self._part, self._offset = part, 0
            with (
                suppress(FileNotFoundError),
                open(f"{self._folder}/{part_name(self._stream, part)}", "rb") as file,
            ):
                file.seek(self._offset)
                while data := file.read(_CHUNK):
                    self._offset += len(data)
                    yield LogChunk(rank=self._rank, stream=self._stream, data=data, attempt=self._attempt)
                    if len(data) < _CHUNK:
                        break


def read_logs(run: Run, ranks: Collection[int] | None, follow: bool) -> Iterator[LogChunk]:
    """Attempt by attempt and rank by rank. When following, new output comes as it is written."""
    cursors: list[_Cursor] = []
    attempts_seen = 0
    pause = _QUICKEST_LOOK
    while True:
        running = run.status == "running"
        while attempts_seen < len(stored(run)["attempts"]):
            for cursor in cursors:
                yield from cursor.new_chunks()
            cursors = _cursors(run, attempts_seen, ranks)
            attempts_seen += 1
        pause = min(pause * 2, _SLOWEST_LOOK)
        for cursor in cursors:
            for chunk in cursor.new_chunks():
                pause = _QUICKEST_LOOK
                yield chunk
        if not (follow and running):
            return
        # No kind of notification reaches across a shared file system.
        time.sleep(pause)
        try:
            run = Run(run.id)
        except DAMAGED:
            return


def _cursors(run: Run, attempt: int, ranks: Collection[int] | None) -> list[_Cursor]:
    workers = (stored_plan(run) or {}).get("workers", [])
    local_ranks = {worker["rank"]: worker["local_rank"] for worker in workers}
    if local_ranks and (absent := sorted(set(ranks or ()) - set(local_ranks))):
        raise UsageError(
            f"run {run.id} has no rank {absent[0]}: its ranks are {min(local_ranks)} to {max(local_ranks)}."
        )
    if not os.path.isdir(folder := f"{run.folder}/attempt_{attempt}"):
        messages.note(f"the logs of attempt {attempt} were not kept (--log-size, --log-dir).")
    return [
        _Cursor(f"{folder}/{local_rank}", attempt, rank, stream)
        for rank, local_rank in local_ranks.items()
        if not ranks or rank in ranks
        for stream in STREAMS
    ]
