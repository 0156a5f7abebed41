"""Keeping the disk use of run records under its caps."""

import os
import time
from contextlib import suppress

from glaunch.runs import liveness, storage

_DAY = 86400
# A launcher on another machine cannot be asked. Its record stays until it has been untouched this long.
_FOREIGN_PATIENCE = 30 * _DAY


def remove_old_records(keep_runs: int, keep_size: int) -> None:
    """Remove the records of ended runs, the oldest first, until the rest fit. A running job's stays."""
    root = storage.runs_folder()
    ended = [found for run_id in storage.stored_run_ids() if (found := _ended(f"{root}/{run_id}"))]
    used = 0
    for count, (_, size, folder) in enumerate(sorted(ended, reverse=True), 1):
        used += size
        if count > keep_runs or used > keep_size:
            storage.remove_tree(folder)


def remove_old_attempts(folder: str, sizes: dict[int, int], limit: int) -> None:
    """Remove the logs of the oldest attempts in `sizes`, but never the newest, until the rest fit."""
    while len(sizes) > 1 and sum(sizes.values()) > limit:
        oldest = min(sizes)
        del sizes[oldest]
        storage.remove_tree(f"{folder}/attempt_{oldest}")


def _ended(folder: str) -> tuple[float, int, str] | None:
    """When the run ended, its size and its folder; `None` for a record that has to stay."""
    try:
        document = storage.read_document(f"{folder}/run.json")
        if document["outcome"]:
            return float(document["ended"]), int(document["disk_bytes"]), folder
        patience = 0
        if liveness.is_alive(folder, document["launcher"]):
            if liveness.shares_kernel(document["launcher"]):
                return None
            patience = _FOREIGN_PATIENCE
    except storage.NewerFormatError:
        return None
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        patience = _DAY  # Damaged, or still being made.
    written = _last_write(folder)
    return (written, storage.disk_use(folder), folder) if time.time() - written >= patience else None


def _last_write(folder: str) -> float:
    latest = 0.0
    for parent, _, names in os.walk(folder):
        for name in (os.curdir, *names):
            with suppress(OSError):
                latest = max(latest, os.stat(f"{parent}/{name}").st_mtime)
    return latest
