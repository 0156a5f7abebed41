"""After a failure with no culprit, each seated node makes an all-reduce with each of its neighbours in a ring."""

import subprocess
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress

from glaunch.rendezvous.spares.seating import Fault, Seating
from glaunch.worker import pair_check

_DEADLINE = 60.0


def _ring(seats: Sequence[int]) -> list[tuple[int, int]]:
    """The first of a pair holds its store."""
    count = len(seats) if len(seats) > 2 else len(seats) - 1
    return [(seats[seat], seats[(seat + 1) % len(seats)]) for seat in range(count)]


class PairChecks:
    def __init__(self, python: str) -> None:
        self._python = python
        self._running: dict[int, subprocess.Popen[bytes]] = {}
        self._deadline = 0.0

    def start(self, seating: Seating, node: int, environment: Mapping[str, str]) -> None:
        self._deadline = time.monotonic() + _DEADLINE
        for pair in (pair for pair in _ring(seating.seats) if node in pair):
            first, rank = seating.members[pair[0]], pair.index(node)
            command = [self._python, pair_check.__file__, first.address, str(first.master_port), str(rank)]
            quiet = subprocess.DEVNULL
            with suppress(OSError):
                self._running[pair[1 - rank]] = subprocess.Popen(
                    command, env=environment, stdin=quiet, stdout=quiet, stderr=quiet, start_new_session=True
                )

    def failed(self) -> list[int] | None:
        """The neighbours with which it did not work. `None` while the checks run."""
        codes = {node: check.poll() for node, check in self._running.items()}
        if None in codes.values() and time.monotonic() < self._deadline:
            return None
        return [node for node, code in codes.items() if code != 0]

    def stop(self) -> None:
        while self._running:
            with self._running.popitem()[1] as check:
                check.kill()


def fault_of_pairs(seats: Sequence[int], failed: Mapping[int, Sequence[int]]) -> Fault | None:
    """A bad node fails with both neighbours. Of a bad link's ends, the later is tried first."""
    ring = _ring(seats)
    bad = [pair for pair in ring if pair[1] in failed.get(pair[0], ()) or pair[0] in failed.get(pair[1], ())]
    if not bad or len(bad) == len(ring) > 1:
        return None
    counts = Counter(seats.index(node) for pair in bad for node in pair)
    seat = max(counts, key=lambda one: (counts[one], one))
    return Fault(seat, "link", f"link of seat {seat}")
