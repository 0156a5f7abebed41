"""How a run ended."""

import signal
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, kw_only=True)
class WorkerExit:
    """How one worker ended."""

    rank: int
    local_rank: int
    pid: int
    exit_code: int
    """As a shell reports it: 128 + N for signal N."""
    signal: str | None = None
    """The name of the signal that killed it."""
    error: str | None = None
    """The exception that ended it."""


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """How a run ended."""

    run_id: str
    status: str
    """`succeeded`, `failed`, `stopped` (by a signal) or `timed-out` (also by a hang); `running` if it was detached."""
    exit_code: int
    attempts: int = 1
    failure: WorkerExit | None = None
    """The worker whose failure ended the last attempt."""
    cause: Mapping[str, Any] | None = None
    """Why the last attempt failed or hung, as in `glaunch show --json`."""

    @property
    def ok(self) -> bool:
        return self.exit_code == 0


def outcome_from(document: Mapping[str, Any]) -> Outcome:
    failure = document["failure"]
    return Outcome(**{**document, "failure": failure and WorkerExit(**failure)})


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def ending(exit_code: int, signal: str | None) -> str:
    return f"was killed by {signal}" if signal else f"exited with code {exit_code}"
