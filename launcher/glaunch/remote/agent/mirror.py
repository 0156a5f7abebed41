"""Sending what is new in a node's record. Logs only grow; any other file is replaced in one step."""

import os
from contextlib import suppress

from glaunch.remote.agent.folders import walk
from glaunch.remote.agent.wire import PIECE, Wire


class Mirror:
    def __init__(self, folder: str, sizes: dict[str, int]) -> None:
        """`sizes` are those of the files that the client has."""
        self._folder, self._sizes = folder, sizes
        self._times: dict[str, int] = {}

    def send_news(self, wire: Wire) -> bool:
        # Read first and sent last: by the time that it tells of the end, the logs are whole.
        records = {
            path: self._read(path) for path, status in walk(self._folder) if self._is_record(path, status)
        }
        present = {path: status for path, status in walk(self._folder) if _is_wanted(path)}
        is_new = bool(records)
        # Likewise the messages, which speak of the logs.
        for path in sorted(present, key=lambda path: (path.endswith("messages.log"), len(path), path)):
            size, known = present[path].st_size, self._sizes.get(path)
            if known is None or known < size or (known != size and not path.endswith(".log")):
                is_new = True
                self._send_file(wire, path, (known or 0) if path.endswith(".log") else 0, size)
        for path, data in records.items():
            wire.send("file", data, path=path, offset=0, is_whole=True)
        for path in [path for path in self._sizes if path not in present and _is_wanted(path)]:
            del self._sizes[path]
            wire.send("gone", path=path)
        return is_new

    def _is_record(self, path: str, status: os.stat_result) -> bool:
        if not path.endswith("/run.json") or self._times.get(path) == (
            stamp := hash((status.st_mtime_ns, status.st_size))
        ):
            return False
        self._times[path] = stamp
        return True

    def _read(self, path: str) -> bytes:
        with open(f"{self._folder}/{path}", "rb") as file:
            return file.read()

    def _send_file(self, wire: Wire, path: str, offset: int, size: int) -> None:
        with suppress(FileNotFoundError), open(f"{self._folder}/{path}", "rb") as file:
            file.seek(offset)
            while True:
                data = file.read(min(PIECE, size - offset))
                wire.send("file", data, path=path, offset=offset, is_whole=False)
                offset = self._sizes[path] = offset + len(data)
                if offset >= size or not data:
                    return


def _is_wanted(path: str) -> bool:
    name = os.path.basename(path)
    return not (name in ("lock", "run.json") or name.startswith(".") or name.endswith(".partial"))
