"""Writing the record of a run while it goes on. No failure here ever ends the job."""

import os
import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, fields
from typing import Any

from glaunch import __version__, messages
from glaunch.config.job import Job
from glaunch.errors import reason
from glaunch.masking import masked, masked_words, scrubbed
from glaunch.runs import liveness, storage
from glaunch.runs.outcome import Outcome, WorkerExit
from glaunch.runs.retention import note_ended


class Record:
    def __init__(
        self,
        run_id: str,
        job: Job,
        command: Sequence[str],
        plugin_settings: Mapping[str, Any],
        secrets: Collection[str],
    ) -> None:
        self.run_id = run_id
        self.secrets = secrets
        self.folder: str | None = storage.record_folder(run_id)
        """`None` if the state folder cannot be written."""
        self._lock: int | None = None
        self._warned = False
        try:
            os.makedirs(storage.runs_folder(), 0o700, exist_ok=True)
            os.mkdir(self.folder, 0o700)
            self._lock = liveness.hold_lock(self.folder)
        except OSError as error:
            self._warn(error)
            self.folder = None
        settings = masked("", {field.name: getattr(job, field.name) for field in fields(job)})
        self._document: dict[str, Any] = {
            "format": storage.FORMAT,
            "id": run_id,
            "name": job.name,
            "provider": job.on,
            "version": __version__,
            "command": scrubbed(masked_words(command), secrets),
            "cwd": os.getcwd(),
            "launcher": {**liveness.this_machine(), "pid": os.getpid(), "locked": self._lock is not None},
            "started": time.time(),
            "ended": None,
            "settings": scrubbed(settings, secrets),
            "plugin_settings": masked("", plugin_settings),
            "facts": {},
            "log_folder": None,
            "attempts": [],
            "outcome": None,
            "error": None,
        }
        self._save()
        if self._warned and self.folder:
            storage.remove_tree(self.folder)
            self.folder = None

    def save_plan(self, document: Mapping[str, Any]) -> None:
        self._write("plan.json", scrubbed(document, self.secrets))

    def remember(self, facts: Mapping[str, Any]) -> None:
        self._document["facts"].update(scrubbed(masked("", facts), self.secrets))
        self._save()

    def attempt_started(
        self, started: float, port: int, pids: Mapping[int, int], log_folder: str | None
    ) -> None:
        """`pids` is by rank."""
        self._document["log_folder"] = log_folder
        attempts = self._document["attempts"]
        workers = [
            {"rank": rank, "pid": pid, "exit_code": None, "signal": None} for rank, pid in pids.items()
        ]
        attempts.append(
            {
                "number": len(attempts),
                "started": started,
                "ended": None,
                "master_port": port,
                "workers": workers,
                "failure": None,
            }
        )
        self._save()

    def attempt_ended(self, exits: Mapping[int, WorkerExit], failure: WorkerExit | None) -> None:
        """Saved with what follows at once: the next attempt, or the outcome."""
        attempt = self._document["attempts"][-1]
        attempt.update(ended=time.time(), failure=failure and asdict(failure))
        for worker in attempt["workers"]:
            if ended := exits.get(worker["rank"]):
                worker.update(exit_code=ended.exit_code, signal=ended.signal)

    @property
    def attempts(self) -> int:
        return len(self._document["attempts"])

    def finish(self, outcome: Outcome, error: str | None = None) -> None:
        self._document.update(ended=time.time(), outcome=asdict(outcome), error=scrubbed(error, self.secrets))
        self._save()
        if self.folder:
            note_ended(self.run_id)
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None

    def _save(self) -> None:
        self._write("run.json", self._document)

    def _write(self, name: str, document: Mapping[str, Any]) -> None:
        if self.folder:
            try:
                storage.write_document(f"{self.folder}/{name}", document)
            except OSError as error:
                self._warn(error)

    def _warn(self, error: OSError) -> None:
        if not self._warned:
            self._warned = True
            messages.warn(
                f"cannot write the run record under {storage.state_folder()}: {reason(error)}. The job goes on "
                "without it. Set GLAUNCH_HOME to a folder that can be written."
            )
