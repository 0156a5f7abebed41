"""Seeded histories of faults and cut links on real launchers, and an election among 1,000 simulated nodes.

    sudo .venv/bin/python benchmarks/partitions.py [HISTORIES] [SEED]

The hosts are the tests' network namespaces.
"""

import os
import random
import resource
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from glaunch.plan.rendezvous import RendezvousInfo
from glaunch.process.event_loop import EventLoop
from glaunch.rendezvous.params import RendezvousParams
from glaunch.rendezvous.spares.election import Election
from harness import ROOT

LETTERS, AT_ONCE, PATIENCE = "abcde", 20, 90
QUICKLY = "--master-addr nodea --node-timeout 2 --shutdown-timeout 0.5"
# A rank holds a lock, so two nodes with one rank show. It ignores SIGTERM, as one that is saving does.
WORKER = """
trap '' TERM
exec 9> "rank$RANK.lock"
flock -n 9 || touch split
echo "$(hostname)" > "rank$RANK.host"
until [ -e go ]; do
    [ -e "crash-$(hostname)" ] && exit 1
    sleep 0.2 9>&-
done
"""


def waits_for(condition: Callable[[], object]) -> bool:
    deadline = time.monotonic() + PATIENCE
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.1)
    return bool(condition())


def history(seed: int) -> str:
    """`fine`, or what went wrong. Two faults come, each up to the limit of what the job can survive."""
    chance, hosts = random.Random(seed), import_module("support.hosts").Hosts(LETTERS)
    size = chance.choice([2, 3])
    with closing(hosts), tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "work.sh").write_text(WORKER)
        flags = f"--nnodes {size} --spares {5 - size} {QUICKLY}".split()
        nodes = {
            letter: subprocess.Popen(
                hosts.on(letter, sys.executable, "-m", "glaunch", *flags, "--node-rank", number, "work.sh"),
                cwd=folder,
                env={**os.environ, "GLAUNCH_HOME": name},
                stderr=(folder / f"{letter}.log").open("w"),
            )
            for number, letter in enumerate(LETTERS)
        }
        try:
            verdict = play(chance, hosts, folder, size, nodes)
        finally:
            for node in nodes.values():
                node.kill()
                node.wait()
        if verdict == "fine" and not waits_for(lambda: not hosts.processes()):
            verdict = "a process was left"
        if verdict != "fine":
            print(
                f"seed {seed}: {verdict}",
                *(path.read_text() for path in sorted(folder.glob("?.log"))),
                sep="\n--\n",
            )
        return verdict


def play(
    chance: random.Random, hosts: Any, folder: Path, size: int, nodes: dict[str, "subprocess.Popen[bytes]"]
) -> str:
    def seated() -> list[str]:
        return [path.read_text().strip()[-1:] for path in folder.glob("rank*.host")]

    def has_healed(without: set[str]) -> bool:
        return len(own := set(seated()) - {""}) == size and own.isdisjoint(without)

    def is_answered(crashing: str) -> bool:
        """The same crash on a second node is taken for the program's."""
        return crashing not in seated() or "the program's" in "".join(
            map(Path.read_text, folder.glob("?.log"))
        )

    dead: set[str] = set()
    for _ in range(2):
        if not waits_for(lambda: has_healed(dead)):
            return "a healthy node was kept out"
        time.sleep(1.5 + chance.random())
        kind, victim = (
            chance.choice(["kill", "cut", "cut two", "flap", "crash"]),
            chance.choice(sorted(seated())),
        )
        gone = {
            victim,
            *(
                chance.sample(sorted(nodes.keys() - {*seated(), *dead}), 1)
                if kind == "cut two" and not dead
                else ()
            ),
        }
        if kind == "kill":
            hosts.crash(victim)
            dead.add(victim)
        elif kind == "crash":
            (folder / f"crash-node{victim}").touch()
        else:
            list(map(hosts.cut, gone))
        if kind == "flap":
            time.sleep(chance.uniform(0.5, 5))
        elif kind == "crash":
            waits_for(partial(is_answered, victim))
        elif not waits_for(partial(has_healed, gone | dead)):
            return "a healthy node was kept out"
        (folder / f"crash-node{victim}").unlink(missing_ok=True)
        list(map(hosts.mend, gone))
    time.sleep(5)
    (folder / "go").touch()
    living = [node for letter, node in nodes.items() if letter not in dead]
    if not waits_for(lambda: all(node.poll() is not None for node in living)):
        return "a node did not end"
    return (
        "the job split"
        if (folder / "split").exists()
        else "a node failed"
        if any(n.returncode for n in living)
        else "fine"
    )


def simulated_election(count: int) -> None:
    """Node 0 has a process of its own, and all other nodes share one."""

    def node(position: int, loop: EventLoop) -> Election:
        rdzv = RendezvousInfo(0, count - 10, "127.0.0.1", 29555, "simulated")
        params = RendezvousParams(rdzv, position, count - 10, 8, "", 600, 10, 10, 0, 30, True, None)
        return Election(params, 10, 1, loop, lambda _: "")

    def bare_loop() -> EventLoop:
        signals, reaper, relay = (os.pipe()[0] for _ in range(3))
        parts: list[Any] = [
            SimpleNamespace(fileno=partial(int, fd), wakeup_fd=fd, take=tuple)
            for fd in (signals, reaper, relay)
        ]
        return EventLoop(parts[0], parts[1], parts[2], None, lambda: None)

    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    first = node(0, bare_loop())
    if (child := os.fork()) == 0:
        loop = bare_loop()
        others = [node(position, loop) for position in range(1, count)]
        for other in others:
            other._join(other._wait())
        while not loop.until(lambda: False, 0.5):
            for other in others:  # Its attempt is over at once.
                other._used = other.seating.epoch * other.seating.is_chosen or other._used
    try:
        first.await_seat(True)
        for _ in range(3):
            time.sleep(1)
            began, used = time.perf_counter(), time.process_time()
            first.await_seat(True)
            print(
                f"{count} nodes: {time.perf_counter() - began:.2f} s, {time.process_time() - used:.2f} s of CPU"
            )
    finally:
        os.kill(child, 9)
        os.waitpid(child, 0)


def main() -> None:
    count, seed = (int(word) for word in [*sys.argv[1:], *["300", "0"][len(sys.argv) - 1 :]])
    simulated_election(1000)
    sys.path.append(str(ROOT / "tests"))
    with ThreadPoolExecutor(AT_ONCE) as pool:
        print(dict(Counter(pool.map(history, range(seed, seed + count)))))


if __name__ == "__main__":
    main()
