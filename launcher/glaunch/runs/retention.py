"""Keeping the disk use of run records under its caps."""

import os
import time
from contextlib import suppress

from glaunch.runs import liveness, storage

_DAY = 86400
# A job on another machine cannot be asked. Its record stays until it has been untouched this long.
_FOREIGN_PATIENCE = 30 * _DAY
RESULTS_ELSEWHERE = "remote_folder"
"""While a run has this fact, `glaunch fetch` still needs its record."""


def note_ended(run_id: str) -> None:
    """Leave an empty file whose name says when the run ended and how large its record is.

    One listing then tells a launch what a hundred records would. Without the note, the record is read.
    """
    size = storage.disk_use(storage.record_folder(run_id))
    with suppress(OSError):
        os.makedirs(_notes_folder(), 0o700, exist_ok=True)
        open(f"{_notes_folder()}/{run_id}-{time.time_ns()}-{size}", "xb").close()


def remove_old_records(keep_runs: int, keep_size: int) -> None:
    """Remove the records of ended runs, the oldest first, until the rest fit. A running job's stays."""
    root = storage.runs_folder()
    notes = _notes()  # Listed first, so that a note without a record is a stale one.
    run_ids = set(storage.stored_run_ids())
    ended = [(found, name) for name in run_ids if (found := notes.get(name) or _ended(f"{root}/{name}"))]
    used = 0
    for count, ((_, size), run_id) in enumerate(sorted(ended, reverse=True), 1):
        used += size
        if count > keep_runs or used > keep_size:
            storage.remove_tree(f"{root}/{run_id}")
            run_ids.remove(run_id)
    for run_id in notes.keys() - run_ids:
        with suppress(OSError):
            os.unlink("{}/{}-{}-{}".format(_notes_folder(), run_id, *notes[run_id]))


def remove_old_attempts(folder: str, sizes: dict[int, int], limit: int) -> None:
    """Remove the logs of the oldest attempts in `sizes`, but never the newest, until the rest fit."""
    while len(sizes) > 1 and sum(sizes.values()) > limit:
        oldest = min(sizes)
        del sizes[oldest]
        storage.remove_tree(f"{folder}/attempt_{oldest}")


def _notes_folder() -> str:
    return f"{storage.state_folder()}/ended"


def _notes() -> dict[str, tuple[int, int]]:
    notes = {}
    with suppress(OSError):
        for name in os.listdir(_notes_folder()):
            with suppress(ValueError):
                run_id, ended, size = name.split("-")
                notes[run_id] = (int(ended), int(size))
    return notes


def _ended(folder: str) -> tuple[int, int] | None:
    """When the run ended, in nanoseconds, and its size; `None` for a record that has to stay."""
    patience = 0
    try:
        document = storage.read_document(f"{folder}/run.json")
        if not document["outcome"] and liveness.is_alive(folder, document["launcher"]):
            if liveness.shares_kernel(document["launcher"]):
                return None
            patience = _FOREIGN_PATIENCE
        elif not document["outcome"] and document.get("is_remote"):
            patience = _FOREIGN_PATIENCE
        elif document["facts"].get(RESULTS_ELSEWHERE):
            patience = 2 * _FOREIGN_PATIENCE
    except storage.NewerFormatError:
        return None
    except storage.DAMAGED:
        patience = _DAY  # It may also be in the making.
    written = _last_write(folder)
    return (int(written * 1e9), storage.disk_use(folder)) if time.time() - written >= patience else None


def _last_write(folder: str) -> float:
    latest = 0.0
    for parent, _, names in os.walk(folder):
        for name in (os.curdir, *names):
            with suppress(OSError):
                latest = max(latest, os.stat(f"{parent}/{name}").st_mtime)
    return latest
