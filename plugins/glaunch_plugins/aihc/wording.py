"""Pieces of the plugin's messages."""

from collections.abc import Collection
from difflib import get_close_matches
from typing import TypeVar

import glaunch

_LONGEST = 500
T = TypeVar("T", bound=str)


def one_line(text: object) -> str:
    """What the service said, made safe for a terminal and fit to stand in a sentence."""
    line = "".join(char for char in " ".join(str(text).split()) if char.isprintable()).rstrip(".")
    return line if len(line) <= _LONGEST else f"{line[:_LONGEST]}…"


def advice(unknown: str, known: Collection[str]) -> str:
    by_spelling = {name.lower(): name for name in known}
    if nearest := get_close_matches(unknown[:100].lower(), by_spelling, n=1):
        return f"Did you mean {by_spelling[nearest[0]]}?"
    return f"Choose from: {', '.join(known)}."


def chosen(what: str, given: str, known: Collection[T]) -> T:
    """The name in `known` that `given` spells, whatever its case."""
    for name in known:
        if name.lower() == given.strip().lower():
            return name
    raise glaunch.UsageError(f"AIHC has no {what} {given[:100]!r}. {advice(given, known)}")
