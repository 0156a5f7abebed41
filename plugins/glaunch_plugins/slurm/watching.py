"""Keeping an eye on a submitted job without burdening the controller."""

import os
import time
from contextlib import suppress

import glaunch
from glaunch_plugins.slurm.commands import FORGOTTEN, State, state_of
from glaunch_plugins.slurm.script import order_path

_QUICKEST_ASK, _SLOWEST_ASK = 0.25, 15.0
_OUTAGE = 1800
_REASONS = {
    "Resources": "it is next, and waits for nodes to become free",
    "Priority": "other jobs are ahead of it",
    "Dependency": "it waits for another job",
    "BeginTime": "its start time has not come",
    "JobHeldUser": "it is held; scontrol release frees it",
    "JobHeldAdmin": "an administrator holds it",
    "PartitionTimeLimit": "it asks for more time than the partition allows, and will never start",
    "PartitionNodeLimit": "the partition does not allow its number of nodes",
    "PartitionConfig": "the partition cannot give what it asks for",
    "PartitionDown": "the partition is down",
}
_ENDINGS = {
    "CANCELLED": ("stopped", 143, "was cancelled"),
    "PREEMPTED": ("stopped", 143, "was preempted. To have it queued again, set slurm.requeue"),
    "TIMEOUT": ("timed-out", 124, "reached its time limit"),
    "DEADLINE": ("timed-out", 124, "missed its deadline"),
}


class Watcher:
    def __init__(self, run: glaunch.Run) -> None:
        self._run, self.job_id = run, str(run.facts["slurm_job"])
        self.state = State("PENDING")
        self._told = ""
        self._changed = self._answered = time.monotonic()
        self._next_ask = 0.0

    def ask(self) -> State:
        state = state_of(self.job_id)
        self._answered = time.monotonic()
        if state.name != self.state.name:
            self._changed = self._answered
        self.state = state
        return state

    def hurry(self) -> None:
        """A change is expected."""
        self._changed, self._next_ask = time.monotonic(), 0.0

    def goes_on(self, pause: float) -> bool:
        """Ask less often the longer nothing changes, but soon once a node has ended."""
        time.sleep(pause)
        now = time.monotonic()
        is_due = now >= self._next_ask or (
            now - self._answered > 1
            and not self.state.is_pending
            and self._run.outcome_of_nodes() is not None
        )
        if is_due:
            try:
                self._tell(self.ask())
            except glaunch.GlaunchError as error:
                if now - self._answered > _OUTAGE:
                    raise glaunch.GlaunchError(f"{error} Job {self.job_id} may still be running.") from None
                self._say(f"{error} Trying again.")
            self._next_ask = time.monotonic() + min(
                max((now - self._changed) / 5, _QUICKEST_ASK), _SLOWEST_ASK
            )
        return not self.state.has_ended

    def remove_order(self) -> None:
        with suppress(OSError):
            os.unlink(order_path(self._run.id))

    def outcome(self, *, tell: bool = False) -> glaunch.Outcome:
        """Of a job that has ended."""
        self.remove_order()
        state, own = self.state, self._run.outcome_of_nodes()
        # A job that stops within its grace time has only failed, as far as Slurm is concerned.
        name = "PREEMPTED" if state.is_preempted and state.name == "FAILED" else state.name
        if own and (own.status == "succeeded" or name not in _ENDINGS):
            return own
        unknown = ("failed", state.exit_code or 125, f"ended as {state.name} before glaunch could say why")
        status, code, words = _ENDINGS.get(name, unknown)
        if tell:
            glaunch.warn(
                f"Slurm job {self.job_id} {'is no longer known' if state.name == FORGOTTEN else words}."
            )
        return glaunch.Outcome(
            run_id=self._run.id, status=status, exit_code=code, attempts=own.attempts if own else 0
        )

    def _tell(self, state: State) -> None:
        if state.is_pending and state.reason not in ("", "None"):
            why = f"{_REASONS[state.reason]} ({state.reason})" if state.reason in _REASONS else state.reason
            when = (
                f" Slurm expects to start it at {state.starts[:16]}." if state.starts[:1].isdecimal() else ""
            )
            self._say(
                f"Slurm job {self.job_id} is {'queued again' if state.restarts else 'pending'}: {why}.", when
            )
        elif state.name == "RUNNING" and self._told:
            self._say(f"Slurm job {self.job_id} is running.")

    def _say(self, text: str, more: str = "") -> None:
        if text != self._told:
            self._told = text
            glaunch.note(text + more)
