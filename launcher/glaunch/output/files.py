"""Log files. A write that fails costs a warning, and the next write tries again."""

import os
from collections.abc import Collection, Sequence
from contextlib import suppress

from glaunch import messages
from glaunch.encoding import as_bytes
from glaunch.errors import reason
from glaunch.masking import MASK
from glaunch.runs.log_parts import part_name

_LONGEST_FILTERED_LINE = 1 << 26


class Trouble:
    """Says once for a whole folder that its logs cannot be written."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._told = False

    def tell(self, error: OSError) -> None:
        if not self._told:
            self._told = True
            messages.warn(f"cannot write logs under {self._folder}: {reason(error)}. The job goes on.")


class LogFile:
    """A file that is opened at its first write, so that a silent worker costs no descriptor."""

    def __init__(self, path: str, trouble: Trouble) -> None:
        self._path = path
        self._trouble = trouble
        self._fd: int | None = None

    def write(self, data: bytes | memoryview) -> None:
        try:
            if self._fd is None:
                self._fd = os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
            while (written := os.write(self._fd, data)) < len(data):
                data = memoryview(data)[written:]
        except OSError as error:
            self._trouble.tell(error)

    def touch(self) -> None:
        self.write(b"")
        self.close()

    def close(self) -> None:
        if self._fd is not None:
            fd, self._fd = self._fd, None
            try:
                os.close(fd)
            except OSError as error:  # NFS reports a full disk here.
                self._trouble.tell(error)


class RotatingLog:
    """One stream's log in a record. It keeps its first part and its last two, within `limit` bytes."""

    def __init__(
        self, folder: str, stream: str, limit: int, secrets: Collection[str], trouble: Trouble
    ) -> None:
        self._folder, self._stream, self._trouble = folder, stream, trouble
        self._part_size = max(limit // 3, 256)
        self._secrets = sorted(map(as_bytes, secrets), key=len, reverse=True)
        self._withheld = b""
        self._part = self._size = 0
        self._file = LogFile(self._path(0), trouble)

    def write(self, data: bytes) -> None:
        self._append(self._without_secrets(data) if self._secrets else data)

    def close(self) -> None:
        self._append(self._withheld)
        self._withheld = b""
        self._file.close()

    def _append(self, data: bytes) -> None:
        start = 0
        while len(data) - start > (room := self._part_size - self._size):
            # Cut between lines, unless one line fills a whole part.
            end = data.rfind(b"\n", start, start + room) + 1 or start + (0 if self._size else room)
            self._file.write(memoryview(data)[start:end])
            self._rotate()
            start = end
        if start < len(data):
            self._file.write(memoryview(data)[start:])
            self._size += len(data) - start

    def _rotate(self) -> None:
        self._file.close()
        self._part += 1
        self._size = 0
        self._file = LogFile(self._path(self._part), self._trouble)
        if self._part > 2:
            with suppress(OSError):
                os.unlink(self._path(self._part - 2))

    def _without_secrets(self, data: bytes) -> bytes:
        data = self._withheld + data
        for secret in self._secrets:
            data = data.replace(secret, MASK.encode())
        # An end that could be the start of a secret waits for the next write.
        cut = len(data)
        for secret in self._secrets:
            start = data.find(secret[:1], max(len(data) - len(secret) + 1, 0))
            while 0 <= start < cut and not secret.startswith(data[start:]):
                start = data.find(secret[:1], start + 1)
            cut = start if 0 <= start < cut else cut
        self._withheld = data[cut:]
        return data[:cut]

    def _path(self, part: int) -> str:
        return f"{self._folder}/{part_name(self._stream, part)}"


class FilteredLines:
    """Copies one stream's lines that hold any of `needles` to a file that the ranks share."""

    def __init__(self, file: LogFile, needles: Sequence[str], prefix: bytes) -> None:
        self._file = file
        self._needles = [as_bytes(needle) for needle in needles]
        self._prefix = prefix
        self._unfinished = bytearray()

    def write(self, data: bytes) -> None:
        if len(self._unfinished) > _LONGEST_FILTERED_LINE:
            data = b"\n" + data
        self._unfinished += data
        if b"\n" in data:
            *lines, self._unfinished = self._unfinished.split(b"\n")
            wanted = [line for line in lines if any(needle in line for needle in self._needles)]
            self._file.write(b"".join(self._prefix + line + b"\n" for line in wanted))

    def close(self) -> None:
        if self._unfinished:
            self.write(b"\n")
        self._file.close()
