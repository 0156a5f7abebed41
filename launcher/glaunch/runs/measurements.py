"""Reading a run's measurements. The node of rank 0 keeps them in its record."""

import os
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from glaunch.runs import node_records, storage

if TYPE_CHECKING:
    from glaunch.runs.run import Run

LATEST, HISTORY = "latest.json", "history.json"
PROFILE_REQUEST = "profile-request.json"
"""In the run's folder on the node of rank 0, until that node has seen it."""
SUMS = ("steps", "time_us", "input_us", "gc_us", "cpu_us", "runqueue_us")
GAUGES = ("rss_bytes", "device_percent", "device_bytes", "device_celsius")
READINGS = (
    *("cpu_percent", "runqueue_percent", "throttled_percent", "rss_bytes"),
    *(
        "device_percent",
        "device_bytes",
        "device_total_bytes",
        "device_celsius",
        "device_mhz",
        "device_throttled",
    ),
)
GOODPUT = ("steps_us", "startup_us", "pauses_us", "stalls_us", "restarts_us", "ending_us")
_ROW = ("step", "step_us", "input_us", "gc_us", "idle_us", *READINGS, "file", "line", "function")


def stored_document(folder: str, name: str) -> dict[str, Any] | None:
    with suppress(*storage.DAMAGED):
        return storage.read_document(f"{folder}/{name}")
    return None


def folder_of(run_folder: str) -> str | None:
    """The newest, since in an elastic job rank 0 can move to another node."""
    having = [
        path for path in (run_folder, *node_records.folders(run_folder)) if os.path.exists(f"{path}/{LATEST}")
    ]
    return max(having, key=lambda path: os.path.getmtime(f"{path}/{LATEST}"), default=None)


def snapshot(run: "Run") -> dict[str, Any]:
    """How the run stands, or how it ended. A rank that has no measurements has nulls."""
    folder = folder_of(run.folder)
    latest = (folder and stored_document(folder, LATEST)) or {}
    rows = {row["rank"]: row for row in latest.get("ranks", ())}
    # By this machine's clock, which may not be the node's.
    age = (
        max(time.time() - os.path.getmtime(f"{folder}/{LATEST}"), 0)
        if latest and not run.status.has_ended
        else 0
    )
    for row in rows.values():
        row["idle_us"] = (
            None if row["idle_us"] is None or run.status.has_ended else row["idle_us"] + round(age * 1e6)
        )
    for part in filter(None, map(node_records.document, (run.folder, *node_records.folders(run.folder)))):
        for worker in (worker for attempt in part["attempts"][-1:] for worker in attempt["workers"]):
            own = {"rank": worker["rank"], "host": part["launcher"]["host"], "pid": worker["pid"]}
            rows.setdefault(worker["rank"], {**own, **dict.fromkeys(_ROW), "rates": []})
    return {
        **{key: latest.get(key) for key in ("attempt", "unit", "steps", "step_us")},
        "goodput": _goodput(latest, run.started) if latest.get("steps") else None,
        "findings": latest.get("findings", []),
        "ranks": [rows[rank] for rank in sorted(rows)],
    }


def _goodput(latest: Mapping[str, Any], started: float) -> dict[str, Any]:
    spent = {**latest["goodput"], "waiting_us": max(round((latest["began"] - started) * 1e6), 0)}
    return {"share": round(spent["steps_us"] / (sum(spent.values()) or 1), 3), **spent}
