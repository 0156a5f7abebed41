"""How many workers `--nproc-per-node` means on this machine."""

import os
from collections.abc import Mapping

from glaunch.config.job import Job
from glaunch.errors import UsageError, suggestion
from glaunch.plan.asking import ask
from glaunch.plan.command import interpreter

_KINDS = ("auto", "cpu", "gpu", "xpu", "npu")
_COUNT_DEVICES = """
import sys, torch
kind = {"gpu": "cuda", "auto": "accelerator" if hasattr(torch, "accelerator") else "cuda"}
backend = getattr(torch, kind.get(sys.argv[1], sys.argv[1]), None)
print("unknown" if not hasattr(backend, "device_count") else backend.device_count() * backend.is_available())
"""


def worker_count(job: Job, environment: Mapping[str, str]) -> int:
    kind = job.nproc_per_node
    if isinstance(kind, int):
        return kind
    if kind != "cpu":
        answer = ask(interpreter(job), _COUNT_DEVICES, kind, environment)
        if answer.isdecimal() and int(answer):
            return int(answer)
        if kind != "auto":
            raise _no_devices(kind, answer, interpreter(job))
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _no_devices(kind: str, answer: str, python: str) -> UsageError:
    if kind not in _KINDS and not answer.isdecimal():
        advice = suggestion(kind, _KINDS, "Give a number, gpu, cpu or auto.")
        return UsageError(f"--nproc-per-node cannot be {kind!r}: that is no kind of device. {advice}")
    problem = f"the torch of {python} sees no such device" if answer else f"{python} cannot import torch"
    return UsageError(f"--nproc-per-node {kind}: {problem}. Give a number, or auto.")
