"""The agent's line to the holder of its container. While it is open, the holder knows that a client is there."""

import json
import socket
import time
from typing import Any

_START_TIMEOUT = 60


class HolderLink:
    def __init__(self, path: str) -> None:
        deadline = time.monotonic() + _START_TIMEOUT
        while True:
            self._socket = socket.socket(socket.AF_UNIX)
            if not self._socket.connect_ex(path):
                break
            self._socket.close()
            if time.monotonic() > deadline:
                raise EOFError
            time.sleep(0.01)
        self._answers = self._socket.makefile("rb")

    def ask(self, request: str) -> dict[str, Any]:
        """Gives the holder's state. `EOFError` says that the container is ending."""
        try:
            self._socket.sendall(f"{request}\n".encode())
            return dict(json.loads(self._answers.readline()))
        except (OSError, ValueError):
            raise EOFError from None
