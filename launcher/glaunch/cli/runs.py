"""`glaunch runs`."""

import shlex
import sys
import time
from collections.abc import Mapping
from typing import Any

import click

from glaunch import messages
from glaunch.cli.printing import moment, print_json, print_table
from glaunch.cli.run_access import json_option, summary
from glaunch.launching.earlier_runs import matching_runs
from glaunch.messages import format_duration
from glaunch.runs.outcome import RunState
from glaunch.runs.run import newest_runs
from glaunch.runs.storage import stored_run_ids

_SCREENFUL = 20


@click.command()
@click.option("-a", "--all", "show_all", is_flag=True, help=f"On a terminal, show more than {_SCREENFUL}.")
@click.option("--name", metavar="PATTERN", help="Only those of this name, as in lr-*.")
@click.option("--group", metavar="PATTERN", help="Only those of this group.")
@click.option(
    "--status", "statuses", type=click.Choice(list(map(str, RunState))), multiple=True, help="Only these."
)
@json_option
def runs(
    show_all: bool, name: str | None, group: str | None, statuses: tuple[str, ...], as_json: bool
) -> None:
    """List the runs, the newest first."""
    run_ids = stored_run_ids()
    is_filtered = bool(name or group or statuses)
    is_whole = show_all or is_filtered or as_json or not sys.stdout.isatty()
    chosen = matching_runs(name, group, statuses) if is_whole else newest_runs(_SCREENFUL, complain=True)
    found = sorted(map(summary, chosen), key=lambda run: run["started"], reverse=True)
    if as_json:
        print_json({"runs": found})
        return
    if not found:
        messages.note("no run fits." if is_filtered else "no runs yet. Start one with: glaunch train.py")
        return
    limit = len(found) if is_whole else _SCREENFUL
    shown = [
        run for index, run in enumerate(found) if index < limit or run["status"] in ("running", "pending")
    ]
    print_table(("RUN", "NAME", "STATUS", "STARTED", "TOOK", "COMMAND"), map(_row, shown), cut=True)
    if not is_whole and len(shown) < len(run_ids):
        messages.note(f"{len(run_ids) - len(shown)} older runs are not shown; add --all.")


def duration(run: Mapping[str, Any]) -> str | None:
    end = time.time() if run["status"] == "running" else run["ended"]
    return format_duration(end - run["started"]) if end else None


def _row(run: Mapping[str, Any]) -> tuple[object, ...]:
    status = (
        f"failed ({run['exit_code']})" if run["status"] == "failed" and run["exit_code"] else run["status"]
    )
    return (
        run["id"],
        run["name"],
        f"pending ({run['waiting_for']})" if run["waiting_for"] else status,
        moment(run["started"])[5:16],
        duration(run),
        shlex.join(run["command"][1:]),
    )
