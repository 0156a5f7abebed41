"""The ways in which Linux and its tools write a set of CPUs or nodes."""

from __future__ import annotations

from collections.abc import Iterable

LIMIT = 1 << 16


def parse_cpu_list(text: str) -> tuple[int, ...]:
    """The numbers in a list such as `0-3,8`. Raises `ValueError` for anything else."""
    numbers: set[int] = set()
    for part in filter(None, text.replace(" ", "").strip("\0\n").split(",")):
        first, dash, last = part.partition("-")
        last = last if dash else first
        if not (first.isdecimal() and last.isdecimal() and int(first) <= int(last) < LIMIT):
            raise ValueError(f"{part[:20]!r} is not a number or a range such as 0-3, below {LIMIT}")
        numbers.update(range(int(first), int(last) + 1))
    return tuple(sorted(numbers))


def format_cpu_list(numbers: Iterable[int]) -> str:
    """The reverse of `parse_cpu_list`."""
    runs: list[list[int]] = []
    for number in sorted(numbers):
        if runs and runs[-1][1] == number - 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    return ",".join(str(first) if first == last else f"{first}-{last}" for first, last in runs)


def parse_mask(text: str) -> tuple[int, ...]:
    """The set bits of 32-bit hexadecimal words, the highest first. hwloc leaves a zero word empty."""
    words = text.strip("\0\n ").split(",")
    if len(words) * 32 > LIMIT or len(text) > LIMIT:
        raise ValueError(f"a mask of more than {LIMIT} CPUs")
    mask = 0
    for word in words:
        mask = mask << 32 | int(word or "0", 16)
    return tuple(bit for bit, digit in enumerate(reversed(f"{mask:b}")) if digit == "1")
