"""`--affinity spare-cores`: keep workers off the cores that a storage client, a monitor or the kernel needs.

    glaunch --affinity spare-cores --set spare-cores.cpus=0-1,48-49 --nproc-per-node 8 train.py

The workers share out the other cores, each near its accelerator. `SPARE_CPUS` lists what was kept free, so that
a worker can put a helper process there.
"""

from collections import defaultdict
from dataclasses import dataclass

import glaunch

Core = tuple[int, ...]


@dataclass(frozen=True)
class Settings:
    cpus: str | None = None
    """The CPUs whose whole cores stay free."""
    per_node: int = 1
    """Without `cpus`, so many of the first cores of each NUMA node stay free. A node's last core never does."""

    def __post_init__(self) -> None:
        glaunch.parse_cpu_list(self.cpus or "")
        if self.per_node < 0:
            raise ValueError("per_node cannot be negative.")


class SpareCores(glaunch.Affinity):
    name = "spare-cores"

    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    def bind(self, node: glaunch.Node) -> list[glaunch.Binding]:
        if not (pools := self._pools(node.host)):
            raise glaunch.UsageError("spare-cores.cpus leaves no core for the workers. Name fewer.")
        everything = [core for cores in pools.values() for core in cores]
        spare = glaunch.format_cpu_list(set(node.host.usable_cpus).difference(*everything))
        node.notes.append(f"CPUs {spare} are kept free." if spare else "There is no core to spare.")
        homes = [device.numa_node if device else None for device in node.devices]
        neighbours: dict[int | None, list[int]] = defaultdict(list)
        for local_rank, home in enumerate(homes):
            # Unless every worker has cores near its device, all divide the whole machine.
            neighbours[home if all(other in pools for other in homes) else None].append(local_rank)
        bindings = {}
        for home, ranks in neighbours.items():
            cores = everything if home is None else pools[home]
            for index, local_rank in enumerate(ranks):
                first, end = (len(cores) * n // len(ranks) for n in (index, index + 1))
                own = cores[first : max(end, first + 1)]
                cpus = [cpu for core in own for cpu in core]
                bindings[local_rank] = glaunch.Binding(cpus=cpus, threads=len(own), env={"SPARE_CPUS": spare})
        return [bindings[local_rank] for local_rank in range(node.local_size)]

    def _pools(self, host: glaunch.Host) -> dict[int, list[Core]]:
        """The cores that workers may have, by NUMA node."""
        named = set(glaunch.parse_cpu_list(self._settings.cpus or ""))
        pools = {}
        for number, cpus in host.numa_nodes.items():
            usable = set(cpus).intersection(host.usable_cpus)
            cores = [tuple(usable.intersection(core)) for core in host.cores if named.isdisjoint(core)]
            if cores := [core for core in cores if core]:
                pools[number] = cores if named else cores[min(self._settings.per_node, len(cores) - 1) :]
        return pools


@glaunch.hookimpl
def glaunch_settings() -> type:
    return Settings


@glaunch.hookimpl
def glaunch_affinity(settings: Settings) -> glaunch.Affinity:
    return SpareCores(settings)
