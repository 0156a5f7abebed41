"""A campaign of seeded faults in real gloo jobs: how often glaunch names the right rank.

.venv/bin/python benchmarks/faults.py [COUNT]
"""

import json
import os
import random
import socket
import subprocess
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from harness import describe_machine, print_header, print_row

FAULTS = ("exception", "exit", "segfault", "SIGKILL", "SIGSTOP", "sleep", "skipped collective")
HEALTHY = "none"
STEPS = 12
SCRIPT = f"""
import ctypes, os, signal, sys, time, torch, torch.distributed as dist
fault, victim, at, cleans_up = sys.argv[1], *map(int, sys.argv[2:])
dist.init_process_group("gloo")
try:
    for step in range({STEPS}):
        if (dist.get_rank(), step) == (victim, at):
            if fault == "exception": raise ValueError("injected")
            if fault == "exit": sys.exit(step % 3)
            if fault == "segfault": ctypes.string_at(0)
            if fault.startswith("SIG"): signal.raise_signal(signal.Signals[fault])
            if fault == "sleep": time.sleep(600)
            if fault == "skipped collective": continue
        time.sleep(0.4 if fault == "{HEALTHY}" else 0.01)
        dist.all_reduce(torch.ones(100))
    dist.barrier()
finally:
    if cleans_up: dist.destroy_process_group()
"""


class Case(NamedTuple):
    fault: str
    sizes: tuple[int, ...]
    """The workers of each node."""
    rank: int
    step: int
    cleans_up: bool
    preloads: bool


def case(seed: int, fault: str | None = None) -> Case:
    dice = random.Random(seed)
    sizes = dice.choice([(2,), (3,), (4,), (1, 1), (2, 1), (2, 2)])
    rank, step = dice.randrange(sum(sizes)), dice.randrange(1, STEPS)
    return Case(
        fault or FAULTS[seed % len(FAULTS)], sizes, rank, step, dice.random() < 0.5, dice.random() < 0.8
    )


def verdict(chosen: Case, folder: Path) -> str:
    """`right`, or what went wrong."""
    (folder / "job.py").write_text(SCRIPT)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    glaunch = [sys.executable, "-m", "glaunch"]
    flags = [
        "--hang-timeout",
        "3",
        "--nnodes",
        len(chosen.sizes),
        "--master-addr",
        "127.0.0.1",
        "--master-port",
        port,
    ]
    flags += ["--preload", "torch"] * chosen.preloads
    script = ["job.py", chosen.fault, chosen.rank, chosen.step, int(chosen.cleans_up)]
    environment = {**os.environ, "GLAUNCH_HOME": str(folder), "XDG_CONFIG_HOME": str(folder)}
    with open(folder / "output", "wb") as output:
        nodes = [
            subprocess.Popen(
                [*glaunch, *map(str, [*flags, "--node-rank", node, "--nproc-per-node", size, *script])],
                cwd=folder,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
            for node, size in enumerate(chosen.sizes)
        ]
    try:
        codes = {node.wait(200) for node in nodes}
    finally:
        for node in nodes:
            node.kill()
    if left := _processes_of(folder):
        return f"left {left}"
    causes = [json.loads(path.read_text())["outcome"]["cause"] for path in folder.glob("runs/*/run.json")]
    named = [cause and cause["ranks"] for cause in causes]
    is_healthy = chosen.fault == HEALTHY
    if named == [None if is_healthy else [chosen.rank]] * len(nodes) and (codes == {0}) == is_healthy:
        return "right"
    return f"exit {codes}, named {named}: {(folder / 'output').read_text()[-700:]}"


def _processes_of(folder: Path) -> list[psutil.Process]:
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.environ().get("GLAUNCH_HOME") == str(folder) and process.status() != "zombie":
                found.append(process)
    return found


def main() -> None:
    count = int(sys.argv[1]) if sys.argv[1:] else 200
    cases = [*map(case, range(count)), *(case(seed, HEALTHY) for seed in range(count // 10))]

    def run(chosen: Case) -> bool:
        with tempfile.TemporaryDirectory() as folder:
            if (said := verdict(chosen, Path(folder))) != "right":
                print(chosen, said, file=sys.stderr, flush=True)
        return said == "right"

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        right = Counter(
            chosen.fault for chosen, is_right in zip(cases, pool.map(run, cases), strict=True) if is_right
        )
    print(describe_machine())
    print_header("Fault", "Cases", "Right")
    for fault, total in Counter(chosen.fault for chosen in cases).items():
        print_row(fault, total, right[fault])


if __name__ == "__main__":
    main()
