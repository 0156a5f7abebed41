"""Made-up machines."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import pytest

from glaunch.host.model import Device, Host


def make_host(
    nodes: int = 2,
    cores: int = 8,
    threads: int = 2,
    l3: int = 8,
    gpus: Sequence[int | None] = (),
    nics: Sequence[int] = (),
    kind: str = "nvidia",
    **changes: Any,
) -> Host:
    """A machine with `nodes` NUMA nodes of `cores` cores each, and `l3` cores to a cache.

    CPUs are numbered as Linux does: each core's first thread, then each one's second. `gpus` and `nics` give
    the node of each device. `changes` replace fields of the `Host`, such as `usable_cpus`.
    """
    total = nodes * cores
    all_cores = [tuple(range(core, total * threads, total)) for core in range(total)]
    by_node = [all_cores[node * cores : (node + 1) * cores] for node in range(nodes)]
    numa = {node: _cpus(own) for node, own in enumerate(by_node)}
    host = Host(
        usable_cpus=_cpus(all_cores),
        cores=tuple(all_cores),
        numa_nodes=numa,
        usable_memory_nodes=tuple(numa),
        l3_groups=tuple(_cpus(own[start : start + l3]) for own in by_node for start in range(0, cores, l3)),
        packages=numa,
        accelerators=tuple(
            Device(
                f"0000:{0x10 + n:02x}:00.0", kind, node, () if node is None else numa.get(node, ()), index=n
            )
            for n, node in enumerate(gpus)
        ),
        nics=tuple(
            Device(f"0000:{0x80 + n:02x}:00.0", "nic", node, numa[node], name=f"mlx5_{n}", rdma_port=1)
            for n, node in enumerate(nics)
        ),
    )
    return replace(host, **changes)


def _cpus(cores: Iterable[Sequence[int]]) -> tuple[int, ...]:
    return tuple(sorted(cpu for core in cores for cpu in core))


def _with_odd_nodes() -> Host:
    """As on POWER9: the nodes are 0 and 8, and the GPUs' memory makes more of them."""
    host = make_host(threads=4)
    nodes = {0: host.numa_nodes[0], 8: host.numa_nodes[1], 254: (), 255: ()}
    gpus = tuple(
        Device(f"000{n}:04:00.0", "nvidia", node, nodes[node], index=n) for n, node in enumerate((0, 8))
    )
    return replace(host, numa_nodes=nodes, usable_memory_nodes=tuple(nodes), accelerators=gpus)


_EIGHT_GPUS = (0, 0, 0, 0, 1, 1, 1, 1)
SAMPLES: dict[str, Callable[[], Host]] = {
    "server": lambda: make_host(cores=24, gpus=_EIGHT_GPUS, nics=(0, 1)),
    "one-cpu": lambda: make_host(nodes=1, cores=1, threads=1),
    "hybrid-laptop": lambda: make_host(
        nodes=1,
        threads=1,
        cores=8,
        cpu_kinds=((0, 1, 2, 3), (4, 5, 6, 7)),
        gpus=(None,),
    ),
    # Half of one core, none of the second node, and so none near half of the GPUs.
    "container": lambda: make_host(
        gpus=_EIGHT_GPUS, usable_cpus=(2, 3, 5, 18, 19), usable_memory_nodes=(0,), cpu_quota=2.5
    ),
    "odd-nodes": _with_odd_nodes,
}


@pytest.fixture(params=list(SAMPLES))
def sample_host(request: pytest.FixtureRequest) -> Host:
    """Runs the test on each of several machines, among them the shapes that policies tend to forget."""
    return SAMPLES[request.param]()
