"""What `glaunch_event` is told."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from glaunch.runs.outcome import Outcome


@dataclass(frozen=True, kw_only=True)
class Event:
    kind: str
    """`start`, `failure`, `hang`, `restart`, `finding`, `evict`, `return` or `end`. Later releases may add others."""
    run_id: str
    name: str | None
    host: str
    time: float
    """Seconds since the epoch."""
    attempt: int
    message: str
    """In the words that the user is shown."""
    cause: Mapping[str, Any] | None = None
    """Of a `failure` or a `hang`, as in `glaunch show --json`."""
    finding: Mapping[str, Any] | None = None
    """Of a `finding`, with the fields of `Finding`."""
    outcome: Outcome | None = None
    """Of the `end`."""
