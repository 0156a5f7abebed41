"""What a Job, its pods and their events say: how the job stands, why it waits, and whether waiting can help."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import datetime
from typing import Any, NamedTuple

import glaunch
from glaunch import RunState
from glaunch_plugins.k8s.kubectl import Kubectl
from glaunch_plugins.k8s.manifests import INDEX, LABEL
from glaunch_plugins.k8s.settings import QUANTITY

_PASSING_PULL_ERROR = r"toomanyrequests|\b(429|50[0234]) [A-Z]|timeout|EOF|reset by peer|QPS|context canceled"
_QUICK_START, _PYTHON_START, _SLOW_START = 2, 10, 30
_UNITS = {
    "m": 1e-3,
    "k": 1e3,
    "M": 1e6,
    "G": 1e9,
    "T": 1e12,
    "Ki": 2**10,
    "Mi": 2**20,
    "Gi": 2**30,
    "Ti": 2**40,
}


class _Wait(NamedTuple):
    reason: str
    advice: str | None = None
    """Given only if waiting cannot help."""
    is_queued: bool = False


def state_of(kubectl: Kubectl, name: str, python: str) -> glaunch.JobState:
    objects = kubectl.items("jobs,pods", f"--selector={LABEL}={name}")
    job = next((found for found in objects if found["kind"] == "Job"), None)
    pods = sorted(
        (p for p in objects if p["kind"] == "Pod"), key=lambda pod: pod["metadata"]["creationTimestamp"]
    )
    nodes = [_node(kubectl, pod, python) for pod in pods]
    state = glaunch.JobState(phase=RunState.LOST, summary="was deleted", nodes=nodes, raw=(job, pods))
    if not job or job["metadata"].get("deletionTimestamp"):
        return state
    broken = next(filter(None, (_broken(pod, python) for pod in pods)), None)
    if end := _condition(job, "Complete") or _condition(job, "Failed") or _condition(job, "FailureTarget"):
        is_abandoned = end.get("reason") == "DeadlineExceeded"
        return replace(
            state,
            phase=RunState.SUCCEEDED
            if end["type"] == "Complete"
            else RunState.STOPPED
            if is_abandoned
            else RunState.FAILED,
            summary="ended because no glaunch followed it" if is_abandoned else f"ended: {_sentence(end)}",
            ended=_moment(end["lastTransitionTime"]),
            problem=broken,
        )
    placed = [pod for pod in pods if pod["status"]["phase"] != "Pending" and not _is_leaving(pod)]
    if len(placed) >= job["spec"]["completions"] or broken:
        return replace(state, phase=RunState.RUNNING, summary="is running", problem=broken)
    waits = list(_waits(kubectl, job, pods))
    wait = min(waits, key=lambda one: not one.advice, default=_Wait(""))
    if wait.advice:
        return replace(
            state,
            phase=RunState.PENDING,
            summary="",
            problem=f"the job cannot start: {wait.reason}. {wait.advice}",
        )
    summary = wait.reason and f"is waiting: {wait.reason}"
    return replace(state, phase=RunState.PENDING, summary=summary, is_queued=wait.is_queued)


def warnings_of(state: glaunch.JobState) -> Iterator[str]:
    for pod in state.raw[1]:
        name, machine = pod["metadata"]["name"], pod["spec"].get("nodeName")
        if _is_lost(pod):
            yield f"Kubernetes has lost touch with {machine}, which runs the pod {name}."
        elif disruption := _condition(pod, "DisruptionTarget"):
            yield f"the pod {name} must leave {machine}: {_sentence(disruption)}."


def deleted_while_starting(state: glaunch.JobState) -> Iterator[str]:
    """The pods that still run, and may have missed their SIGTERM."""
    for pod in state.raw[1]:
        about, running = pod["metadata"], _container_state(pod).get("running")
        if running and about.get("deletionTimestamp") and not _is_lost(pod):
            deleted = _moment(about["deletionTimestamp"]) - about["deletionGracePeriodSeconds"]
            if deleted < _moment(running["startedAt"]) + _PYTHON_START:
                yield about["name"]


def _node(kubectl: Kubectl, pod: Any, python: str) -> glaunch.NodeState:
    name, container = pod["metadata"]["name"], _container_state(pod)
    return glaunch.NodeState(
        name=name,
        index=int(pod["metadata"].get("annotations", {}).get(INDEX, 0)),
        incarnation=pod["metadata"]["uid"],
        shell=kubectl.shell(name, python) if "running" in container and not _is_lost(pod) else None,
        has_started="running" in container or "terminated" in container,
        address=pod["status"].get("podIP"),
        is_lost=_is_lost(pod),
        last_words=container.get("terminated", {}).get("message", ""),
    )


def _broken(pod: Any, python: str) -> str | None:
    """Why a pod has ended without its holder having seen the job through."""
    ended, name = _container_state(pod).get("terminated", {}), pod["metadata"]["name"]
    said = ended.get("message", "").strip().rpartition("\n")[2]
    if _is_leaving(pod) or ended.get("exitCode") == glaunch.ContainerProvider.replace_code:
        return None
    if ended.get("reason") == "StartError":
        return f"the pod {name} cannot run {python}: {said.rpartition(': ')[2]}. Set k8s.python to the image's Python."
    if ended.get("reason") == "OOMKilled" and " exited with code " not in said:
        return f"the pod {name} ran out of memory. Raise k8s.memory, which also pays for /dev/shm."
    if pod["status"]["phase"] == "Failed" and " exited with code " not in said:
        return f"the pod {name} failed: {(said or _sentence(pod['status']) or 'see kubectl describe pod').rstrip('.')}."
    return None


def _waits(kubectl: Kubectl, job: Any, pods: Sequence[Any]) -> Iterator[_Wait]:
    if job["spec"].get("suspend"):
        queue = job["metadata"]["labels"].get("kueue.x-k8s.io/queue-name")
        yield _Wait(f"the queue {queue} has not admitted it" if queue else "it is suspended", is_queued=True)
        return
    present = [pod for pod in pods if not _is_leaving(pod)]
    if len(present) < job["spec"]["completions"]:
        for event in _last_warning(kubectl, job) if len(present) == len(pods) else ():
            yield _not_created(event["message"].removeprefix("Error creating: "), job["spec"]["completions"])
    for pod in present:
        if pod["status"]["phase"] == "Pending":
            yield from _pod_waits(kubectl, pod)


def _not_created(message: str, nodes: int) -> _Wait:
    reason = re.sub(
        r'^(\(combined from similar events\): Error creating: )?pods? "[^"]*" is forbidden: ', "", message
    )
    if quota := re.search(r"exceeded quota: .*requested: (\S+), used: \S+, limited: (\S+)", reason):
        asked, limits = (
            {k: _amount(v) for k, v in re.findall(r"([^,=]+)=([^,]+)", part)} for part in quota.groups()
        )
        if all(nodes * asked[name] <= limit for name, limit in limits.items()):
            return _Wait(reason, is_queued=True)
        return _Wait(reason, "It could not fit even if it were alone. Ask for less, or for a larger quota.")
    if (
        re.search("forbidden|is invalid|denied the request", message)
        and "status unknown for quota" not in message
    ):
        return _Wait(reason, "Check [plugins.k8s]; --dry-run prints the manifests.")
    return _Wait(reason)


def _pod_waits(kubectl: Kubectl, pod: Any) -> Iterator[_Wait]:
    if unplaced := _condition(pod, "PodScheduled", "False"):
        reason = re.sub(r"\.? (no new claims to deallocate, )?preemption: .*", "", _sentence(unplaced))
        is_missing = re.search(r'persistentvolumeclaim "[^"]*" not found', reason)
        yield (
            _Wait(is_missing[0], "Create it, or check k8s.pvc and k8s.volumes.")
            if is_missing
            else _Wait(reason, None, True)
        )
        return
    statuses = [*pod["status"].get("initContainerStatuses", ()), *pod["status"].get("containerStatuses", ())]
    for image, waiting in ((status["image"], status["state"].get("waiting", {})) for status in statuses):
        if "Image" in waiting.get("reason", ""):
            said = _sentence(waiting)
            may_pass = re.search(_PASSING_PULL_ERROR, said) or re.fullmatch(
                r'Back-off pulling image "[^"]*"', said
            )
            reason = f"the image {image} cannot be pulled: {said.rpartition(chr(34) + ': ')[2]}"
            yield _Wait(reason, None if may_pass else "Check k8s.image and k8s.pull_secrets.")
        elif waiting.get("reason") == "CreateContainerConfigError" and "timed out" not in _sentence(waiting):
            yield _Wait(_sentence(waiting), "Check [plugins.k8s] and the pod template.")
    if _age(pod) > _QUICK_START:
        yield from _event_waits(kubectl, pod)
    if _age(pod) > _SLOW_START:
        yield _Wait(
            f"{pod['spec'].get('nodeName') or 'its scheduler'} has not started the pod {pod['metadata']['name']}"
        )


def _event_waits(kubectl: Kubectl, pod: Any) -> Iterator[_Wait]:
    events = _events(kubectl, pod)
    for event in events:
        missing = re.search(r'(secret|configmap) "([^"]*)" not found', event["message"])
        if missing and not missing[2].startswith(pod["metadata"]["labels"][LABEL]):
            yield _Wait(missing[0], "Create it, or check k8s.volumes and the pod template.")
    for event in events[-1:]:
        if event["reason"] == "Pulling" or (
            event["type"] == "Warning" and "glaunch-files" not in event["message"]
        ):
            yield _Wait(_sentence(event))


def _last_warning(kubectl: Kubectl, job: Any) -> list[Any]:
    return [event for event in _events(kubectl, job)[-1:] if event["reason"] == "FailedCreate"]


def _events(kubectl: Kubectl, about: Any) -> list[Any]:
    events = kubectl.items("events", f"--field-selector=involvedObject.uid={about['metadata']['uid']}")
    return sorted(events, key=lambda event: (event.get("lastTimestamp") or "", event["type"] == "Warning"))


def _age(pod: Any) -> float:
    """By two clocks, so it decides only what is said."""
    return abs(datetime.now().timestamp() - _moment(pod["metadata"]["creationTimestamp"]))


def _moment(text: str) -> float:
    return datetime.fromisoformat(text.replace("Z", "+00:00")).timestamp()


def _container_state(pod: Any) -> dict[str, Any]:
    return next(
        (s["state"] for s in pod["status"].get("containerStatuses", ()) if s["name"] == "glaunch"), {}
    )


def _is_leaving(pod: Any) -> bool:
    return bool(pod["metadata"].get("deletionTimestamp") or _condition(pod, "DisruptionTarget"))


def _is_lost(pod: Any) -> bool:
    """Only the node controller marks a pod as not ready while its containers are."""
    return bool(_condition(pod, "ContainersReady") and _condition(pod, "Ready", "False")) and not pod[
        "spec"
    ].get("readinessGates")


def _condition(found: Any, kind: str, status: str = "True") -> Any:
    conditions = found["status"].get("conditions", ())
    return next((one for one in conditions if (one["type"], one["status"]) == (kind, status)), None)


def _sentence(said: Any) -> str:
    return " ".join(str(said.get("message") or said.get("reason") or "").split()).rstrip(".")


def _amount(quantity: str) -> float:
    parts = re.fullmatch(QUANTITY, quantity)
    return float(parts[1]) * _UNITS.get(parts[2], 1) if parts else float("inf")
