"""Pictures of a machine: its parts as a tree, and its cores with the ranks on them."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import groupby

from glaunch.cli.printing import print_lines, printable
from glaunch.host.cpu_lists import format_cpu_list
from glaunch.host.model import Device, Host
from glaunch.messages import counted
from glaunch.output.prefix import RANK_COLOURS

_KIND_NAMES = {
    "nvidia": "NVIDIA GPU",
    "amd": "AMD GPU",
    "ascend": "Ascend NPU",
    "other": "accelerator",
    "nic": "NIC",
}
_RANK_MARKS = "0123456789abcdefghijklmnopqrstuvwyz"
_LONGEST_LIST = 8


def short_list(cpus: Sequence[int]) -> str:
    """A CPU list, with the middle of a long one left out."""
    parts = format_cpu_list(cpus).split(",")
    return ",".join(parts if len(parts) <= _LONGEST_LIST else [*parts[:3], "...", parts[-1]])


def print_machine(host: Host, visible: Sequence[Device]) -> None:
    from rich.console import Console
    from rich.text import Text
    from rich.tree import Tree

    def branch(parent: Tree, text: str, style: str = "") -> Tree:
        return parent.add(Text(printable(text), style))

    with_cpus = {node: cpus for node, cpus in host.numa_nodes.items() if cpus}
    counts = [counted(len(host.packages), "package")] if host.packages else []
    counts += [
        counted(len(with_cpus), "NUMA node"),
        counted(len(host.cores), "core"),
        counted(len(host.online_cpus), "CPU"),
    ]
    root = Tree(Text(", ".join(counts), "bold"))
    for line in _limits(host):
        branch(root, line, "yellow")
    packages = {package: branch(root, f"package {package}") for package in host.packages}
    for node, cpus in with_cpus.items():
        parent = next((packages[package] for package, own in host.packages.items() if cpus[0] in own), root)
        twig = branch(parent, f"node {node}: {_node_summary(host, cpus)}", "cyan")
        for device in sorted((*host.accelerators, *host.nics), key=lambda device: device.pci):
            if device.numa_node == node:
                branch(twig, _device_line(device, visible), "magenta" if device.kind == "nic" else "green")
    for device in (*host.accelerators, *host.nics):
        if device.numa_node not in with_cpus:
            branch(root, f"{_device_line(device, visible)}, node unknown")
    if memory_only := [node for node in host.numa_nodes if node not in with_cpus]:
        branch(root, f"memory without CPUs: nodes {format_cpu_list(memory_only)}")
    console = Console(highlight=False)
    with console.capture() as capture:
        console.print(root)
    print_lines(capture.get())


def core_map(host: Host, cpus_by_rank: Mapping[int, Sequence[int]], colour: bool) -> list[str]:
    """A row for each NUMA node, with a mark for each core and a space between L3 groups."""
    users = defaultdict(set)
    for rank, cpus in cpus_by_rank.items():
        for cpu in cpus:
            users[cpu].add(rank)
    usable = set(host.usable_cpus)
    l3 = {cpu: index for index, group in enumerate(host.l3_groups) for cpu in group}

    def mark(core: tuple[int, ...]) -> str:
        ranks = set().union(*(users[cpu] for cpu in core))
        if len(ranks) != 1:
            return "+" if ranks else "x" if usable.isdisjoint(core) else "."
        letter = _RANK_MARKS[(rank := ranks.pop()) % len(_RANK_MARKS)]
        return f"\x1b[{RANK_COLOURS[rank % len(RANK_COLOURS)]}m{letter}\x1b[0m" if colour else letter

    rows = []
    width = len(str(max(node for node, cpus in host.numa_nodes.items() if cpus)))
    for node, cpus in host.numa_nodes.items():
        own = set(cpus)
        cores = sorted((l3.get(core[0], -1), core) for core in host.cores if core[0] in own)
        groups = [
            "".join(mark(core) for _, core in group) for _, group in groupby(cores, lambda pair: pair[0])
        ]
        rows += [f"node {node:<{width}}  {' '.join(groups)}"] if groups else []
    return rows


def _limits(host: Host) -> list[str]:
    lines = []
    if host.usable_cpus != host.online_cpus:
        lines.append(f"allowed CPUs: {short_list(host.usable_cpus)}")
    if host.usable_memory_nodes and len(host.usable_memory_nodes) < len(host.numa_nodes):
        lines.append(f"allowed memory: nodes {short_list(host.usable_memory_nodes)}")
    if host.cpu_quota:
        lines.append(f"CPU quota: {host.cpu_quota:g}")
    if host.cpu_kinds:
        lines.append(f"hybrid CPU, fastest first: {' | '.join(map(short_list, host.cpu_kinds))}")
    return lines


def _node_summary(host: Host, cpus: tuple[int, ...]) -> str:
    own = set(cpus)
    cores, caches = (
        sum(not own.isdisjoint(group) for group in groups) for groups in (host.cores, host.l3_groups)
    )
    parts = [
        counted(cores, "core"),
        *([counted(caches, "L3 group")] if caches else []),
        f"CPUs {short_list(cpus)}",
    ]
    return ", ".join(parts)


def _device_line(device: Device, visible: Sequence[Device]) -> str:
    line = " ".join(filter(None, (device.pci, _KIND_NAMES[device.kind], device.name)))
    if device.kind == "nic":
        return line + (" (down)" if device.rdma_port == 0 else "")
    if device in visible:
        return f"{line} (device {visible.index(device)})"
    return line + (" (out of reach)" if device.index is None else " (hidden)")
