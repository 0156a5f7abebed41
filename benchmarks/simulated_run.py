"""Feeds the monitor the reports of a job that does not exist, as fast as it takes them."""

from collections.abc import Callable
from typing import Any

from glaunch.monitor.job import JobMonitor

Step = Callable[[int, int], dict[str, Any]]
"""For a rank and a step: what differs from a healthy one. Times are microseconds."""
LOOP = ["train.py", 30, "train"]


def simulate(
    monitor: JobMonitor,
    ranks: int,
    steps: int,
    step: Step,
    *,
    start: float = 0,
    pause: float = 1,
    device: str | None = None,
    is_lockstep: bool = True,
) -> float:
    """The ranks report every `pause` seconds. In lockstep, they wait for the slowest. Gives the time at the end."""
    now = reported = start
    rows: list[list[Any]] = [[] for _ in range(ranks)]
    for number in range(1, steps + 1):
        own = [
            {"cpu": 100_000, "input": 0, "gc": 0, "sleep": 0, "queued": 0, **step(rank, number)}
            for rank in range(ranks)
        ]
        busy = [sum(one[key] for key in ("cpu", "input", "gc", "sleep", "queued")) for one in own]
        slowest = max(busy)
        now += (slowest + 2000) / 1e6
        for one, time, own_rows in zip(own, busy, rows, strict=True):
            wall = (slowest if is_lockstep else time) + 2000
            # With a device, a rank spins where it waits, in a line of its own.
            spun = 0 if device is None else wall - time
            samples = [
                [kind, one.get("is_aside", False), one.get("site", LOOP), one[kind]]
                for kind in ("input", "gc", "sleep")
            ]
            samples += [
                ["compute", False, LOOP, one["cpu"]],
                ["code" if spun else "wait", False, LOOP, wall - time],
            ]
            times = [wall, one["input"], one["gc"], one["cpu"] + spun, one["queued"]]
            own_rows.append([number, 1, *times, 0, [sample for sample in samples if sample[3]]])
        if now - reported >= pause or number == steps:
            reported = now
            for rank, one in enumerate(own):
                readings = {
                    "rss_bytes": 1 << 30,
                    "family_bytes": 1 << 30,
                    "free_bytes": 1 << 34,
                    **one.get("readings", {}),
                }
                about = {
                    "rank": rank,
                    "host": f"node{rank // 8}",
                    "pid": 1,
                    "readings": readings,
                    "device": device,
                }
                state = {
                    "unit": "optimizer",
                    "step": number,
                    "idle_us": 0,
                    "at": LOOP,
                    "loader": [],
                    "loader_use": one.get("loader_use", 0),
                    "is_last": False,
                }
                monitor.add({**about, **state, "rows": rows[rank]}, now)
            rows = [[] for _ in range(ranks)]
            monitor.tick(now)
    monitor.tick(now, is_last=True)
    monitor.save(now, is_last=True)
    return now
