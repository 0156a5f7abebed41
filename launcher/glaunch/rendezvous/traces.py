"""Carrying `--profile`'s files to node 0, where no provider does it."""

import base64
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

_PIECE = 1 << 20
_NAME = r"rank\d+\.(pt\.trace\.json\.gz|flight\.json|status)"


def pieces(folder: str) -> Iterator[dict[str, Any]]:
    with suppress(OSError):
        for name in sorted(
            name for name in os.listdir(folder) if re.fullmatch(_NAME, name)
        ):  # A status comes last.
            with open(f"{folder}/{name}", "rb") as file:
                while data := file.read(_PIECE):
                    is_first = file.tell() == len(data)
                    yield {"name": name, "is_first": is_first, "data": base64.b64encode(data).decode()}


def store(folder: str, piece: dict[str, Any]) -> None:
    if not re.fullmatch(_NAME, piece["name"]):
        raise ValueError
    with suppress(OSError):  # The analysis names a rank that is missing.
        os.makedirs(folder, exist_ok=True)
        with open(f"{folder}/{piece['name']}", "wb" if piece["is_first"] else "ab") as file:
            file.write(base64.b64decode(piece["data"]))
