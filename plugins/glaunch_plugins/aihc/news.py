"""Telling the user what has changed about a job, each thing once."""

import re
from collections.abc import Callable, Iterable

import glaunch
from glaunch_plugins.aihc.errors import AihcError
from glaunch_plugins.aihc.models import STOPPED, Event, Job, Pod, objects, text
from glaunch_plugins.aihc.wording import one_line

_STATES = {
    "Created": "is queued",
    "Scheduled": "has its nodes",
    "Starting": "is starting",
    "Running": "is running",
    "Restarting": "is restarting",
    "Abnormal": "has a pod that failed",
    "Stopping": "is stopping",
    "Succeeded": "succeeded",
    "Failed": "failed",
    **dict.fromkeys(STOPPED, "was stopped"),
}
# A scheduler may call it `Normal` that a job does not fit, and some answers give the type as a number.
_TROUBLE = re.compile("unschedul|fail|err|back-?off|quota|insufficient|preempt|evict|oom", re.IGNORECASE)
_MOST_REMEMBERED = 4096


class News:
    """Each method gives whether it had something to say."""

    def __init__(self, job_id: str, *, is_quiet: bool) -> None:
        self._job_id = job_id
        self._note: Callable[[str], None] = (lambda message: None) if is_quiet else glaunch.note
        self._warn: Callable[[str], None] = (lambda message: None) if is_quiet else glaunch.warn
        self._status = ""
        self._pods: dict[str, Pod] = {}
        self._told: dict[int, None] = {}

    def of_job(self, job: Job) -> bool:
        has_news = job.status != self._status
        if has_news:
            self._status = job.status
            state = _STATES.get(job.status, f"is in the state {one_line(job.status)}")
            self._note(f"job {self._job_id} {state}{_explanation(job)}.")
        for pod in job.pods:
            before, self._pods[pod.name] = self._pods.get(pod.name), pod
            if before and before.uid and (before.uid, before.restart_count) != (pod.uid, pod.restart_count):
                self._note(f"{_called(pod)} was restarted.")
            if pod.reason and pod.status != "Succeeded" and self._is_new(pod.status, pod.reason):
                self._warn(f"{_called(pod)} is {one_line(pod.status).lower()}: {one_line(pod.reason)}.")
            has_news |= before is None or before.status != pod.status
        return has_news

    def of_events(self, events: Iterable[Event], pod: Pod | None = None) -> bool:
        has_news = False
        for event in sorted(events, key=lambda event: event.last_seen or 0):
            is_trouble = event.type.lower() == "warning" or _TROUBLE.search(event.reason)
            # What many pods say alike is told for the first of them.
            message = event.message.replace(pod.name, "") if pod else event.message
            if is_trouble and self._is_new(event.reason, message):
                has_news = True
                about = _called(pod) if pod else f"job {self._job_id}"
                self._warn(f"{about}: {one_line(event.reason)}: {one_line(event.message)}.")
        return has_news

    def of_unreadable_log(self, pod: Pod, error: AihcError) -> None:
        if self._is_new("log", str(error.code)):
            self._warn(f"cannot read the log of {_called(pod)}: {error}")

    def _is_new(self, *parts: str) -> bool:
        is_new = self._told.pop(key := hash(parts), True) is True
        self._told[key] = None
        if len(self._told) > _MOST_REMEMBERED:
            del self._told[next(iter(self._told))]
        return is_new


def _called(pod: Pod) -> str:
    return one_line(pod.name) if pod.node_rank is None else f"node {pod.node_rank}"


def _explanation(job: Job) -> str:
    """The timeline's words on a state that needs some."""
    entries = [
        entry for entry in objects(job.raw.get("jobTimeLine")) if entry.get("conditionType") == job.status
    ]
    if job.status not in ("Created", "Restarting", "Abnormal", "Failed") or not entries:
        return ""
    said = one_line(text(max(entries, key=lambda entry: text(entry, "time")), "conditionMessage"))
    return f": {said}" if said else ""
