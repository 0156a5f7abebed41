"""The records of a run's nodes, which a provider has them keep, or copies, under `nodes/` in its own."""

import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from glaunch.runs import storage
from glaunch.runs.attempts import all_attempts


def folders(run_folder: str) -> list[str]:
    try:
        names = os.listdir(f"{run_folder}/nodes")
    except OSError:
        return []
    return [f"{run_folder}/nodes/{name}" for name in sorted(filter(str.isdecimal, names), key=int)]


def document(folder: str) -> dict[str, Any] | None:
    with suppress(*storage.DAMAGED):
        return storage.read_document(f"{folder}/run.json")
    return None


def documents(run_folder: str) -> list[dict[str, Any]]:
    return list(filter(None, map(document, folders(run_folder))))


def deciding(records: Iterable[dict[str, Any]]) -> dict[str, Any] | None:
    """Nodes that met end alike, unless one left early. One that could not even start is why the others stopped."""
    ended = [part for part in records if part["outcome"]]
    return min(
        ended,
        key=lambda part: (
            not (part["outcome"]["status"] == "failed" and part["outcome"]["failure"]),
            part["outcome"]["status"] != "succeeded",
            not part["error"] or bool(part["attempts"]),
        ),
        default=None,
    )


def merged(run_folder: str, own: Mapping[str, Any]) -> dict[str, Any]:
    """The attempts with all nodes' workers, and the error, as the run's own record would have them."""
    attempts: dict[int, dict[str, Any]] = {}
    for folder in folders(run_folder):
        if not (part := document(folder)):
            continue
        for attempt in all_attempts(folder, part):
            known = attempts.setdefault(attempt["number"], {**attempt, "workers": []})
            if not known["ended"]:  # A node that was lost has not seen the attempt's end.
                known |= {key: value for key, value in attempt.items() if key != "workers"}
            workers = known["workers"]
            workers += [{**worker, "host": part["launcher"]["host"]} for worker in attempt["workers"]]
    error = own["error"] or (own["outcome"] and (deciding(documents(run_folder)) or {}).get("error")) or None
    return {
        "attempts": all_attempts(run_folder, own) or [attempts[n] for n in sorted(attempts)],
        "error": error,
    }
