"""What the supervisor needs from the other nodes, whichever way they meet."""

import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from glaunch.plan.meeting import Meeting
from glaunch.plan.ports import HeldPort


class Report(NamedTuple):
    """How an attempt ended on one node. It travels as JSON."""

    node: int
    host: str
    status: str
    """An outcome's status; or `aborted` for another node's sake, `lost`, or `grown` when a node wants to join."""
    exit_code: int = 0
    text: str = ""
    """What to tell the user."""
    failure: dict[str, Any] | None = None
    is_final: bool = False
    """Whether it rules out another attempt."""
    hint: str = ""
    """Where to look, if the job ends by it."""
    nodes: int = 1
    """How many were in the attempt."""


class Verdict(NamedTuple):
    """What all nodes do after an attempt. It travels as JSON."""

    status: str
    exit_code: int
    text: str = ""
    failure: dict[str, Any] | None = None
    goes_on: bool = False
    restarts: int = 0
    """How many the job has used, the coming one included."""
    absent: Sequence[int] | None = None
    """If the nodes must meet anew: those that will not come."""


Judge = Callable[[Sequence[Report]], Verdict]
"""Gets the reports in the order in which the nodes' troubles became known."""


class GaveUpError(Exception):
    """A signal or the time limit came while waiting for other nodes."""


class NotNeededError(Exception):
    """The job had all its nodes, and ended while this one waited for a place."""


class Peers:
    """As given here: a node that has no one to meet."""

    alarm: str | None = None
    """Why something elsewhere ends the current attempt."""
    decides = True
    """Whether the last verdict was made here."""
    restarts = 0
    """As the job counts them. A node that comes late takes the others' count."""

    def __init__(self, meeting: Meeting, avoid: Sequence[int] = ()) -> None:
        self._meeting, self._avoid = meeting, avoid
        self._held: HeldPort | None = None

    def meet(self) -> Meeting:
        """Wait until the next attempt can start."""
        return self._meeting._replace(port=self._hold(self._meeting.port))

    def raise_alarm(self, why: str) -> None:
        """Have the others stop their workers while this node stops its own."""

    def settle(self, report: Report, judge: Judge) -> Verdict:
        return judge([report])

    def close(self, why: str | None = None) -> None:
        """`why` tells the others what made this node leave before the job's end."""
        if self._held:
            self._held.release()

    def _hold(self, port: int | None) -> int:
        Peers.close(self)
        self._held = HeldPort(port, avoid=self._avoid)
        return self._held.number


def host_name() -> str:
    return os.uname().nodename
