"""A shell or a task in a Slurm allocation. Only variables are needed, so it works in a container."""

import re
import socket
from collections.abc import Mapping
from contextlib import suppress
from functools import partial

import glaunch
from glaunch_plugins.clusters.variables import master_port, number
from glaunch_plugins.host_ranges import expand

# The batch, extern and interactive steps have the highest ids, and are shells rather than tasks.
_FIRST_SPECIAL_STEP = 0xFFFFFFF0


def detect(environ: Mapping[str, str]) -> glaunch.Cluster | None:
    if not (
        environ.get("SLURM_JOB_ID") and (environ.get("SLURM_JOB_NODELIST") or environ.get("SLURM_NODELIST"))
    ):
        return None
    step = number(environ, "SLURM_STEP_ID", "SLURM_STEPID", default=_FIRST_SPECIAL_STEP)
    if step < _FIRST_SPECIAL_STEP and "SLURM_PTY_PORT" not in environ:
        return _task(environ, step)
    nodes = number(environ, "SLURM_JOB_NUM_NODES", "SLURM_NNODES", default=1)
    # An salloc shell is usually on a login node, so even a job of one node must be sent there.
    is_on_node = "SLURMD_NODENAME" in environ
    return glaunch.Cluster(
        name="Slurm",
        nodes=nodes,
        master_addr=environ.get("MASTER_ADDR") or first_host(_job_nodes(environ)),
        master_port=master_port(environ, environ["SLURM_JOB_ID"]),
        job_id=environ["SLURM_JOB_ID"],
        spread=None if nodes == 1 and is_on_node else partial(_srun, environ),
    )


def first_host(listing: str) -> str:
    try:
        return next(expand(listing))
    except (ValueError, StopIteration):
        raise glaunch.UsageError(
            f"cannot read Slurm's node list {listing[:60]!r}. Give --master-addr."
        ) from None


def _job_nodes(environ: Mapping[str, str]) -> str:
    return environ.get("SLURM_JOB_NODELIST") or environ["SLURM_NODELIST"]


def _task(environ: Mapping[str, str], step: int) -> glaunch.Cluster:
    nodes = number(environ, "SLURM_STEP_NUM_NODES", "SLURM_NNODES", "SLURM_JOB_NUM_NODES", default=1)
    node_rank = number(environ, "SLURM_NODEID", default=0)
    tasks = number(environ, "SLURM_STEP_NUM_TASKS", "SLURM_NTASKS", default=nodes)
    job_id = f"{environ['SLURM_JOB_ID']}.{step}"
    master = environ.get("MASTER_ADDR") or _address(
        first_host(environ.get("SLURM_STEP_NODELIST") or _job_nodes(environ))
    )
    task = None
    if tasks > nodes:
        task = glaunch.Task(
            rank=number(environ, "SLURM_PROCID"),
            world_size=tasks,
            local_rank=number(environ, "SLURM_LOCALID"),
            local_size=_tasks_on(environ, node_rank) or -(-tasks // nodes),
            is_bound=len(set(environ.get("SLURM_CPU_BIND_LIST", "").split(","))) > 1,
        )
    return glaunch.Cluster(
        name="srun",
        nodes=nodes,
        node_rank=node_rank,
        master_addr=master,
        master_port=master_port(environ, job_id),
        job_id=job_id,
        task=task,
        shares_console=True,
    )


def _tasks_on(environ: Mapping[str, str], node_rank: int) -> int | None:
    """From a list such as `2(x3),1`."""
    listing = environ.get("SLURM_STEP_TASKS_PER_NODE") or environ.get("SLURM_TASKS_PER_NODE", "")
    for count, repeats in re.findall(r"(\d+)(?:\(x(\d+)\))?", listing):
        if (node_rank := node_rank - int(repeats or 1)) < 0:
            return int(count)
    return None


def _address(node: str) -> str:
    """A node's name in Slurm need not be a host's. Only then is scontrol asked, if it is there."""
    with suppress(OSError, UnicodeError):
        socket.getaddrinfo(node, None)
        return node
    import subprocess

    with suppress(OSError, subprocess.SubprocessError):
        shown = subprocess.run(["scontrol", "show", "node", node], capture_output=True, text=True, timeout=10)
        if found := re.search(r"NodeAddr=(\S+)", shown.stdout):
            return found[1]
    return node


def _srun(environ: Mapping[str, str], nodes: int) -> list[str]:
    """One task on each node, with all that the job has there, whatever tasks it was allocated for."""
    if nodes > (held := number(environ, "SLURM_JOB_NUM_NODES", "SLURM_NNODES", default=1)):
        raise glaunch.UsageError(
            f"--nnodes is {nodes}, but this Slurm allocation has {held}. Drop it, or lower it."
        )
    return [
        # A request for each task would now be for the one task, which is to have the whole node's.
        "env",
        *(
            f"-u{name}"
            for name in environ
            if re.fullmatch(r"(SLURM|SRUN)_(\w+_PER_TASK|NTASKS_PER_\w+|GPUS|GPU_BIND|TRES_BIND)", name)
        ),
        "srun",
        f"--nodes={nodes}",
        f"--ntasks={nodes}",
        "--ntasks-per-node=1",
        "--whole",
        "--overlap",
        "--cpu-bind=none",
        "--export=ALL",
        "--input=all",
        "--kill-on-bad-exit=0",
        "--quiet",
        *_gpus(environ, held),
    ]


def _gpus(environ: Mapping[str, str], nodes: int) -> list[str]:
    """Of GPUs that were requested by task or for the whole job, a step gets too few unless it asks by node."""
    model, colon, count = (environ.get("SLURM_GPUS_PER_TASK") or environ.get("SLURM_GPUS", "")).rpartition(
        ":"
    )
    if not count.isdecimal():
        return []
    if environ.get("SLURM_GPUS_PER_TASK"):
        each = int(count) * min(_tasks_on(environ, node) or 1 for node in range(nodes))
    else:
        each = min(int(count) // nodes, number(environ, "SLURM_GPUS_ON_NODE", default=int(count)))
    return [f"--gpus-per-node={model}{colon}{each}"] if each else []
