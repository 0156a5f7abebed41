"""What the pods of a glaunch job print: the workers' marked lines, glaunch's messages, and how a node ended."""

import json
import re
import sys
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

import glaunch
from glaunch_plugins.aihc.models import STOPPED

LINE_MARK = "[{rank} {stream} #{attempt}] "
OWN_LINE = re.compile(
    r"glaunch: node \d+ (?:started at \S+|exited with code (\d{1,3}) at (\d+\.?\d*)(?: (.*))?)"
)
"""What pod_start.py prints around a node's output."""
_MARKED = re.compile(r"\[(\d{1,9}) (stdout|stderr) #(\d{1,9})\](?: |$)")
_MOST_REMEMBERED = 1000
_TERMINATED = 143


class Ending(NamedTuple):
    time: float
    exit_code: int
    details: str
    """The node's outcome as JSON, if its launcher got as far as having one."""


def ending_in(own_line: "re.Match[str]") -> Ending | None:
    return Ending(float(own_line[2]), int(own_line[1]), own_line[3] or "") if own_line[1] else None


def outcome_of(run_id: str, status: str, endings: Sequence[Ending]) -> glaunch.Outcome:
    """The node that failed first decides. The job's own status counts where no node has said that it failed."""
    ending = min(endings, key=lambda ending: (ending.exit_code == 0, ending.time), default=None)
    code = ending.exit_code if ending else 0
    outcome = glaunch.Outcome(run_id=run_id, status="failed" if code else "succeeded", exit_code=code)
    with suppress(ValueError, KeyError, TypeError):
        said = json.loads(ending.details if ending else "")
        failure = said["failure"] and glaunch.WorkerExit(**said["failure"])
        outcome = replace(
            outcome,
            status=said["status"],
            attempts=said["attempts"],
            failure=failure,
            cause=said.get("cause"),
        )
    if status in STOPPED:
        return replace(outcome, status="stopped", exit_code=code or _TERMINATED)
    if status != "Succeeded" and not code:
        return replace(outcome, status="failed", exit_code=1)
    return outcome


class Transcript:
    """Takes the pods' lines apart. Those of no worker go to standard error at once."""

    def __init__(self, pods: int, world_size: int | None, ranks: Collection[int] | None = None) -> None:
        self._pods, self._world_size, self._ranks = pods, world_size, ranks
        # A pod that the platform starts again counts its attempts from 0, so its earlier ones are added.
        self._attempts: Counter[int | None] = Counter()
        self._earlier_attempts: Counter[int | None] = Counter()
        self._said_by: dict[str, int | None] = {}

    def chunks(self, node: int | None, lines: Sequence[str]) -> Iterator[glaunch.LogChunk]:
        marks = zip(map(_MARKED.match, lines), lines, strict=True)
        for source, group in groupby(marks, key=lambda pair: pair[0] and pair[0].groups()):
            if not source:
                for _, line in group:
                    self._take_unmarked(node, line)
                continue
            rank, attempt = int(source[0]), self._count_attempt(node, int(source[2]))
            if not self._ranks or rank in self._ranks:
                text = "".join(f"{line[mark.end() :]}\n" for mark, line in group if mark)
                yield glaunch.LogChunk(
                    rank=rank,
                    stream=source[1],
                    data=text.encode(errors="replace"),
                    attempt=attempt,
                    world_size=self._world_size,
                )

    def _count_attempt(self, node: int | None, since_start: int) -> int:
        attempt = self._earlier_attempts[node] + since_start
        self._attempts[node] = max(self._attempts[node], attempt + 1)
        return attempt

    def _take_own(self, node: int | None, ending: Ending | None) -> None:
        if not ending:
            self._earlier_attempts[node] = self._attempts[node]
            self._count_attempt(node, 0)
            return
        with suppress(ValueError, KeyError, TypeError):  # Its last attempts may have printed nothing.
            self._count_attempt(node, json.loads(ending.details)["attempts"] - 1)

    def _take_unmarked(self, node: int | None, line: str) -> None:
        if own := OWN_LINE.fullmatch(line):
            self._take_own(node, ending_in(own))
        if own or not line:
            return
        if line.startswith(("glaunch: ", "  ")):
            if len(self._said_by) > _MOST_REMEMBERED:
                self._said_by.clear()
            if self._said_by.setdefault(line, node) != node:
                return  # What the nodes say alike is said once.
        elif self._pods > 1:
            line = f"node {node}: {line}"
        with suppress(OSError):
            print(line, file=sys.stderr, flush=True)
