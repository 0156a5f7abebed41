"""This node's place in the job, and where the workers meet, by torchrun's rules."""

from typing import NamedTuple

from glaunch import messages
from glaunch.config.job import Job
from glaunch.config.option import flag_name
from glaunch.errors import UsageError, suggestion
from glaunch.registry.entry_points import entry_points

_DEFAULT_PORT = 29500
_BACKENDS = ("static", "c10d", "etcd", "etcd-v2")


class Meeting(NamedTuple):
    node_rank: int
    nodes: int
    address: str
    port: int | None
    """`None` means any free port."""
    name: str
    """The workers' `TORCHELASTIC_RUN_ID`."""


def meeting_of(job: Job, run_id: str) -> Meeting:
    fewest, most = job.nnodes
    if job.standalone:
        if fewest > 1:
            raise UsageError(f"--standalone means one node, but --nnodes is {fewest}. Drop one of the two.")
        unused = ("node_rank", "master_addr", "master_port", "rdzv_endpoint", "rdzv_id")
        return _alone(job, run_id, unused, "under --standalone")
    if job.rdzv_backend != "static":
        _check_backend(job.rdzv_backend, most)
        unused_here = ("node_rank", "master_addr", "master_port", "rdzv_endpoint")
        return _alone(job, job.rdzv_id or "none", unused_here, f"with one node under {job.rdzv_backend}")
    if job.node_rank >= most:
        raise UsageError(
            f"--node-rank {job.node_rank} is out of range: --nnodes {most} gives ranks 0 to {most - 1}. "
            "Check both."
        )
    if most == 1 and job.master_port is None and not job.rdzv_endpoint:
        return _alone(job, run_id, ("master_addr", "rdzv_id"), "with one node and no --master-port")
    return _static(job, most)


def split_endpoint(endpoint: str) -> tuple[str, int]:
    host, _, port = endpoint.rpartition(":")
    if not (host and port.isdecimal() and len(port) <= 5 and int(port) <= 65535):
        raise UsageError(f"--rdzv-endpoint cannot be {endpoint!r}: expected HOST:PORT, such as node0:29500.")
    return _bare_host(host, "--rdzv-endpoint"), int(port)


def _alone(job: Job, name: str, unused: tuple[str, ...], when: str) -> Meeting:
    if flags := [flag_name(key) for key in unused if getattr(job, key)]:
        verb = "has" if len(flags) == 1 else "have"
        messages.note(f"{', '.join(flags)} {verb} no effect {when}: the workers meet on a free port here.")
    return Meeting(0, 1, job.local_addr or "localhost", None, name)


def _static(job: Job, nodes: int) -> Meeting:
    if job.rdzv_endpoint:
        address, port = split_endpoint(job.rdzv_endpoint)
    else:
        address = _bare_host(job.master_addr or "127.0.0.1", "--master-addr")
        port = _DEFAULT_PORT if job.master_port is None else job.master_port
    if port == 0 and nodes > 1:
        raise UsageError("port 0 means any free port, which the other nodes cannot know. Give a fixed one.")
    if job.nnodes[0] != nodes:
        messages.note(f"static rendezvous is not elastic: the job needs all {nodes} nodes.")
    if job.local_addr:
        messages.note("--local-addr has no effect under static rendezvous: the workers use --master-addr.")
    return Meeting(job.node_rank, nodes, address, port or None, job.rdzv_id or "none")


def _bare_host(host: str, flag: str) -> str:
    bare = host[1:-1] if host.startswith("[") and host.endswith("]") else host
    if not bare or bare.count(":") == 1 or not all(c.isalnum() or c in "._-:%" for c in bare):
        raise UsageError(
            f"{flag}: {host!r} is not a host. Give a name or an address, without a port or scheme."
        )
    return bare


def _check_backend(backend: str, nodes: int) -> None:
    if backend not in _BACKENDS:
        known = [*_BACKENDS, *(entry.name for entry in entry_points("torchrun.handlers"))]
        if backend not in known:
            raise UsageError(f"unknown --rdzv-backend {backend!r}. {suggestion(backend, known)}")
    if nodes > 1:
        raise UsageError(
            f"--rdzv-backend {backend} works on one node only. For several, use static rendezvous: "
            "--nnodes N --node-rank I --master-addr HOST --master-port PORT."
        )
