"""Writing the record of a run while it goes on. No failure here ever ends the job."""

import os
import time
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, fields
from typing import Any

from glaunch import __version__, messages
from glaunch.config.job import Job
from glaunch.errors import reason
from glaunch.masking import masked, masked_words, scrubbed
from glaunch.plan.model import Plan
from glaunch.plan.site import Site
from glaunch.runs import liveness, storage
from glaunch.runs.log_parts import MESSAGES
from glaunch.runs.outcome import Outcome, WorkerExit
from glaunch.runs.retention import RESULTS_ELSEWHERE, note_ended


class Record:
    def __init__(
        self,
        site: Site,
        job: Job,
        command: Sequence[str],
        plugin_settings: Mapping[str, Any],
        secrets: Collection[str],
        *,
        is_remote: bool = False,
    ) -> None:
        """A remote run can outlive this process."""
        self.run_id = run_id = site.run_id
        self.secrets = secrets
        self.folder: str | None = site.folder
        """`None` if the state folder cannot be written."""
        self._is_part = site.part is not None
        self._lock: int | None = None
        self._warned = False
        try:
            os.makedirs(os.path.dirname(site.run_folder), 0o700, exist_ok=True)
            os.makedirs(self.folder, 0o700, exist_ok=self._is_part)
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
            "attempts": self._earlier_attempts(),
            "is_remote": is_remote,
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
        self, started: float, plan: Plan, port: int, pids: Mapping[int, int], log_folder: str | None
    ) -> None:
        """`pids` is by rank."""
        self._document["log_folder"] = log_folder
        attempts = self._document["attempts"]
        workers = [
            {
                "rank": w.rank,
                "local_rank": w.local_rank,
                "pid": pids[w.rank],
                "exit_code": None,
                "signal": None,
            }
            for w in plan.workers
            if w.rank in pids
        ]
        attempts.append(
            {
                "number": len(attempts),
                "started": started,
                "ended": None,
                "master_port": port,
                "world_size": plan.world_size,
                "workers": workers,
                "failure": None,
                "cause": None,
            }
        )
        self._save()

    def attempt_ended(
        self,
        exits: Mapping[int, WorkerExit],
        failure: Mapping[str, Any] | None,
        cause: Mapping[str, Any] | None,
    ) -> None:
        """Saved with what follows at once: the next attempt, or the outcome."""
        attempt = self._document["attempts"][-1]
        attempt.update(ended=time.time(), failure=failure, cause=cause)
        for worker in attempt["workers"]:
            if ended := exits.get(worker["rank"]):
                worker.update(exit_code=ended.exit_code, signal=ended.signal)

    @property
    def attempts(self) -> int:
        return len(self._document["attempts"])

    @property
    def ranks(self) -> list[int]:
        """Those of this node in the last attempt."""
        return [
            worker["rank"] for attempt in self._document["attempts"][-1:] for worker in attempt["workers"]
        ]

    def listens_at(self, socket: str | None) -> None:
        """Saved with the first attempt."""
        self._document["socket"] = socket

    def explain(self, error: str | None) -> None:
        """Why the run failed, if no worker did. Saved with the outcome."""
        self._document["error"] = scrubbed(error, self.secrets)

    def finish(self, outcome: Outcome) -> None:
        if outcome.status != "running":
            self._document.update(ended=time.time(), outcome=asdict(outcome))
            self._save()
            if self.folder and not (self._is_part or self._document["facts"].get(RESULTS_ELSEWHERE)):
                note_ended(self.run_id)
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None

    def _earlier_attempts(self) -> list[Any]:
        """A job that a scheduler has queued again goes on in the same record."""
        with suppress(*storage.DAMAGED):
            return list(storage.read_document(f"{self.folder}/run.json")["attempts"]) if self._is_part else []
        return []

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


def keep_messages_in(folder: str) -> None:
    """Send standard error to the record, from where `glaunch logs` and providers show it."""
    with suppress(OSError):
        os.makedirs(folder, 0o700, exist_ok=True)
        fd = os.open(f"{folder}/{MESSAGES}", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        os.dup2(fd, 2)
        os.close(fd)
