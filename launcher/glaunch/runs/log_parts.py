"""The files that hold one stream's log in a record: `stdout.log`, `stdout.1.log`, `stdout.2.log`, ...

Parts are never renamed, so a reader that follows the log cannot lose its place. A number that is missing
marks a gap: that part was dropped, or could not be written. Marking a gap thus needs no room on the disk.
"""

STREAMS = ("stdout", "stderr")
MESSAGES = "messages.log"
"""glaunch's own standard error, where no one is watching it."""
SAID = "messages.jsonl"
"""Each message of a running launcher, with its time."""
DROPPED = "dropped"
"""An empty file that stands in an attempt's folder in place of its logs."""


def part_name(stream: str, number: int) -> str:
    return f"{stream}.{number}.log" if number else f"{stream}.log"


def part_numbers(stream: str, names: list[str]) -> list[int]:
    middles = [
        name[len(stream) + 1 : -4] for name in names if name.startswith(stream) and name.endswith(".log")
    ]
    return sorted(int(middle or 0) for middle in middles if not middle or middle.isdecimal())


def times_name(stream: str, number: int) -> str:
    """Beside a part. Each line has an offset, and the time from which the bytes there were written."""
    return f"{part_name(stream, number).removesuffix('.log')}.times.log"
