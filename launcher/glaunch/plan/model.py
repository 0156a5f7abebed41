"""The plan: frozen data that says exactly which workers this node starts."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from glaunch.masking import masked


@dataclass(frozen=True, kw_only=True)
class Worker:
    """One process of the job."""

    rank: int
    local_rank: int
    node_rank: int
    argv: tuple[str, ...]
    env: Mapping[str, str]
    """Only what glaunch sets, on top of its own environment."""


@dataclass(frozen=True, kw_only=True)
class Plan:
    """This node's share of the job."""

    world_size: int
    workers: tuple[Worker, ...]
    """The workers of this node, by local rank."""
    master_port: int | None
    """`None` means a free port for each attempt."""
    log_folder: str | None
    """Where the attempts' folders go when `--log-dir` is given."""


def for_attempt(plan: Plan, number: int, port: int, folder: str | None) -> Plan:
    """The plan with the variables that change at each restart. `folder` holds the error files."""

    def variables(worker: Worker) -> dict[str, str]:
        return {
            "MASTER_PORT": str(port),
            "TORCHELASTIC_RESTART_COUNT": str(number),
            "TORCHELASTIC_ERROR_FILE": f"{worker_folder(folder, number, worker)}/error.json"
            if folder
            else "",
        }

    return replace(plan, workers=tuple(replace(w, env={**w.env, **variables(w)}) for w in plan.workers))


def attempt_folder(folder: str, number: int) -> str:
    return f"{folder}/attempt_{number}"


def worker_folder(folder: str, number: int, worker: Worker) -> str:
    return f"{attempt_folder(folder, number)}/{worker.local_rank}"


def plan_document(plan: Plan | None, provider: str, details: Mapping[str, Any] | None) -> dict[str, Any]:
    """What `--dry-run --json` prints and a run record keeps."""
    workers = [
        {
            "rank": worker.rank,
            "local_rank": worker.local_rank,
            "node_rank": worker.node_rank,
            "argv": masked("", worker.argv),
            "env": masked("", worker.env),
            "cpus": None,
            "memory": None,
            "device": None,
            "nics": [],
            "coords": {},
            "ports": {},
        }
        for worker in (plan.workers if plan else ())
    ]
    document = {"format": 1, "provider": provider, "world_size": plan and plan.world_size, "workers": workers}
    return document if details is None else {**document, "request": masked("", details)}
