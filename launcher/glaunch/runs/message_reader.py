"""Reading what a launcher has said, with the time of each message."""

import json
import os
import re
from collections import deque
from contextlib import suppress

from glaunch.runs import storage
from glaunch.runs.log_parts import MESSAGES, SAID

_CHUNK = 1 << 20
_MESSAGE = r"(?m)^glaunch: .*(?:\n  .*)*\n|^.+\n?|\n"


class MessageReader:
    """Where no one was watching, `MESSAGES` has all that was said, and `SAID` only gives times to some of that."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._offsets = {MESSAGES: 0, SAID: 0}
        self._unmatched: deque[tuple[float, str]] = deque(maxlen=10_000)

    def new_messages(self) -> list[tuple[float | None, str]]:
        texts = re.findall(_MESSAGE, self._new_lines(MESSAGES).decode(errors="replace"))
        for line in self._new_lines(SAID).splitlines():
            with suppress(*storage.DAMAGED):
                entry = json.loads(line)
                self._unmatched.append((float(entry["time"]), str(entry["text"])))
        if texts or os.path.exists(f"{self._folder}/{MESSAGES}"):
            return [(self._time_of(text), text) for text in texts]
        return [self._unmatched.popleft() for _ in range(len(self._unmatched))]

    def _time_of(self, text: str) -> float | None:
        found = next((entry for entry in self._unmatched if entry[1].startswith(text)), None)
        if found:
            self._unmatched.remove(found)
        return found[0] if found else None

    def _new_lines(self, name: str) -> bytes:
        with suppress(OSError), open(f"{self._folder}/{name}", "rb") as file:
            file.seek(self._offsets[name])
            data = file.read()
            data = data[: data.rfind(b"\n") + 1] or (data if len(data) >= _CHUNK else b"")
            self._offsets[name] += len(data)
            return data
        return b""
