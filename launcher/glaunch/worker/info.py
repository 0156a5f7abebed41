"""`glaunch.worker_info`: a worker's rank, coordinates, groups and ports."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib import import_module
from math import prod
from typing import Any

from glaunch.errors import UsageError, suggestion
from glaunch.placement.api import Place
from glaunch.worker.grid import Grid
from glaunch.worker.variables import PLACE, number_in


@dataclass(frozen=True)
class WorkerInfo:
    """Made by `worker_info`."""

    rank: int
    local_rank: int
    world_size: int
    local_world_size: int
    coords: Mapping[str, int]
    sizes: Mapping[str, int]
    groups: Mapping[str, Sequence[int]]
    """These three are by axis. A group holds the ranks that differ from this one only along its axis."""
    mesh_axes: tuple[str, ...]
    ports: Mapping[str, int]
    """Empty without a start port."""
    peer_ports: Mapping[str, int]
    """The ports of this local rank in another deployment. Empty without one."""
    master_addr: str
    master_port: int | None

    def master_address(self, port: str | None = None) -> tuple[str, int]:
        """The master's host with a port of the plan, or with that of torch's store."""
        if port is not None:
            return self.master_addr, _port(self.ports, port, "Give --start-port or START_PORT.")
        if self.master_port is None:
            raise UsageError("MASTER_PORT is not set. Start the script with glaunch or torchrun.")
        return self.master_addr, self.master_port

    def peer_address(self, host: str, port: str = "remote_rpc_server") -> tuple[str, int]:
        """Where the worker with this local rank listens in the deployment on `host`."""
        return host, _port(self.peer_ports, port, "Set REMOTE_SERVER_PORT to the peer's start port.")

    def device_mesh(self, device_type: str, axes: Sequence[str] | None = None) -> Any:
        """A torch `DeviceMesh` with named dimensions. Every rank must call it.

        `axes` may name others whose sizes multiply to the world size: `("pp", "edp", "ep", "etp")`.
        """
        names = list(axes or self.mesh_axes)
        if prod(self.sizes.get(axis, 0) for axis in names) != self.world_size:
            raise UsageError(
                f"the axes {names} do not make up a world of {self.world_size}: {dict(self.sizes)}."
            )
        # torch lists axes slowest first. Those of size 1 can stand anywhere, and stay where they are.
        spread = [axis for axis in names if self.sizes[axis] > 1]
        by_stride = iter(sorted(spread, key=lambda axis: self.groups[axis][0] - self.groups[axis][1]))
        names = [next(by_stride) if axis in spread else axis for axis in names]
        return import_module("torch.distributed.device_mesh").init_device_mesh(
            device_type, tuple(self.sizes[axis] for axis in names), mesh_dim_names=tuple(names)
        )


def worker_info(environ: Mapping[str, str] | None = None) -> WorkerInfo:
    """This worker's place: as glaunch planned it, or under another launcher from `TP_SIZE` and its kin."""
    environ = os.environ if environ is None else environ
    rank = number_in(environ, "RANK", "WORLD_RANK") or 0
    world_size = number_in(environ, "WORLD_SIZE") or 1
    local_size = number_in(environ, "LOCAL_WORLD_SIZE") or world_size
    place = _planned(environ, rank, world_size) or Grid(world_size, local_size, environ=environ).place(rank)
    return WorkerInfo(
        rank=rank,
        local_rank=_local_rank(environ, rank, local_size),
        world_size=world_size,
        local_world_size=local_size,
        coords={**{axis: group.index(rank) for axis, group in place.groups.items()}, **place.coords},
        sizes={axis: len(group) for axis, group in place.groups.items()},
        groups=place.groups,
        mesh_axes=tuple(place.mesh_axes),
        ports=place.ports,
        peer_ports=place.peer_ports,
        master_addr=environ.get("MASTER_ADDR", "127.0.0.1"),
        master_port=number_in(environ, "MASTER_PORT"),
    )


def _local_rank(environ: Mapping[str, str], rank: int, local_size: int) -> int:
    """LOCAL_RANK is 0 for a worker that is shown one GPU, and only then need it be worked out."""
    given = number_in(environ, "LOCAL_RANK")
    has_one_gpu = "," not in environ.get("CUDA_VISIBLE_DEVICES", ",")
    return rank % local_size if given is None or (given == 0 and has_one_gpu) else given


def place_variable(place: Place, rank: int, world_size: int) -> str:
    groups = {
        axis: f"{group.start}:{group.stop}:{group.step}" if isinstance(group, range) else list(group)
        for axis, group in place.groups.items()
    }
    tables = {name: dict(getattr(place, name)) for name in ("coords", "ports", "peer_ports")}
    content = {"of": [rank, world_size], **tables, "groups": groups, "mesh_axes": list(place.mesh_axes)}
    return json.dumps(content, separators=(",", ":"))


def _planned(environ: Mapping[str, str], rank: int, world_size: int) -> Place | None:
    content = json.loads(environ.get(PLACE) or "{}")
    if content.get("of") != [rank, world_size]:
        return None  # Absent, or inherited from a worker that started a job of its own.
    groups = {
        axis: range(*map(int, group.split(":"))) if isinstance(group, str) else tuple(group)
        for axis, group in content["groups"].items()
    }
    return Place(content["coords"], groups, content["mesh_axes"], content["ports"], content["peer_ports"])


def _port(ports: Mapping[str, int], name: str, if_none: str) -> int:
    if name not in ports:
        raise UsageError(f"there is no port named {name!r}. {suggestion(name, ports) if ports else if_none}")
    return ports[name]
