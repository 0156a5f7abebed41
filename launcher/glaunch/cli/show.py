"""`glaunch show`."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

import click

from glaunch.analysis.wording import goodput_text, pace_text
from glaunch.cli.printing import moment, print_json, print_table, printable
from glaunch.cli.run_access import RUN_HELP, json_option, run_argument, summary
from glaunch.cli.runs import duration
from glaunch.cli.stacks import print_stacks
from glaunch.diagnosis.formatting import place_line
from glaunch.messages import format_duration
from glaunch.runs import node_records, node_status
from glaunch.runs.measurements import restart_costs, snapshot
from glaunch.runs.outcome import ending
from glaunch.runs.protection import why_spared
from glaunch.runs.provenance import code_text, stored_provenance
from glaunch.runs.run import find_run, stored, stored_plan

_MEASURED = ("unit", "steps", "step_us", "goodput", "findings")


@click.command(epilog=RUN_HELP)
@run_argument
@json_option
def show(reference: str, as_json: bool) -> None:
    """Show a run's command, attempts, outcome and findings."""
    run = find_run(reference)
    facts = summary(run)
    record = {**stored(run), **node_records.merged(run.folder, stored(run))}
    costs = restart_costs(run.folder, record["attempts"])
    record["attempts"] = [
        {**one, "cost_us": cost} for one, cost in zip(record["attempts"], costs, strict=True)
    ]
    document = {
        "format": 1,
        **facts,
        "failure": run.outcome and run.outcome.failure and asdict(run.outcome.failure),
        "cause": run.outcome and run.outcome.cause,
        **{
            key: record[key]
            for key in ("error", "attempts", "settings", "plugin_settings", "facts", "log_folder")
        },
        **{key: value for key, value in snapshot(run).items() if key in _MEASURED},
        "nodes": node_status.statuses(run.folder),
        "events": node_status.events(run.folder),
        "provenance": stored_provenance(run.folder),
        "folder": run.folder,
        "spared": why_spared(run.folder, record),
        "plan": stored_plan(run),
    }
    if as_json:
        print_json(document)
        return
    print_table(None, [row for row in _facts(document) if row[1] is not None])
    for finding in document["findings"]:
        print(f"\n{printable(finding['message'])}\n  {printable(finding['advice'])}")
    if document["attempts"]:
        print()
        _print_attempts(document["attempts"])
        print()
        workers = document["attempts"][-1]["workers"]
        more = ["host"] if any("host" in worker for worker in workers) else []
        rows = [(w["rank"], *(w[key] for key in more), w["pid"], _how_ended(w)) for w in workers]
        print_table(("RANK", *map(str.upper, more), "PID", "ENDED"), rows)
    if changes := [event for event in document["events"] if event["kind"] in ("evict", "return", "edited")]:
        print()
        print_table(("ATTEMPT", "EVENT"), [(event["attempt"], event["message"]) for event in changes])
    if stacks := (document["cause"] or {}).get("stacks"):
        print()
        print_stacks(stacks)


def _facts(run: Mapping[str, Any]) -> list[tuple[str, object]]:
    status = run["status"] + ("" if run["exit_code"] is None else f", exit code {run['exit_code']}")
    if run["status"] == "lost":
        status += " (glaunch was killed, or its machine went down)"
    cause = run["cause"] or {}
    return [
        ("Run", run["id"]),
        ("Name", run["name"]),
        ("Group", run["group"]),
        ("Status", status),
        ("Waits for", run["waiting_for"]),
        ("Cause", cause.get("message") or run["error"] or _failure(run["failure"])),
        ("At", cause.get("file") and place_line(cause)[0].removeprefix("at ")),
        ("Seen", cause.get("facts")),
        ("Try", cause.get("advice")),
        ("Command", shlex.join(run["command"])),
        ("In", run["cwd"]),
        ("Code", run["provenance"] and code_text(run["provenance"]["code"])),
        ("Where", f"{run['provider']}, from {run['host']} (pid {run['pid']})"),
        ("World size", _world_size(run)),
        ("Started", moment(run["started"])),
        ("Took", duration(run)),
        ("Steps", pace_text(run) if run["steps"] else None),
        ("Goodput", run["goodput"] and goodput_text(run["goodput"])),
        *((name, _spelt(value)) for name, value in run["facts"].items() if not name.startswith("_")),
        ("Log folder", run["log_folder"]),
        ("Record", run["folder"]),
        ("Spared", None if run["status"] in ("running", "pending") else run["spared"]),
    ]


def _world_size(run: Mapping[str, Any]) -> object:
    last = run["attempts"][-1] if run["attempts"] else {}
    return last.get("world_size") or (run["plan"] and run["plan"]["world_size"])


def _spelt(fact: object) -> object:
    return " ".join(map(str, fact)) or None if isinstance(fact, list) else fact


def _print_attempts(attempts: Sequence[Mapping[str, Any]]) -> None:
    rows = list(map(_attempt_row, attempts))
    if len(attempts) == 1:
        print_table(("ATTEMPT", "STARTED", "TOOK", "CAUSE"), rows)
        return
    costs = [None if one["cost_us"] is None else format_duration(one["cost_us"] / 1e6) for one in attempts]
    rows = [(*row[:3], cost, row[3]) for row, cost in zip(rows, costs, strict=True)]
    print_table(("ATTEMPT", "STARTED", "TOOK", "COST", "CAUSE"), rows)


def _attempt_row(attempt: Mapping[str, Any]) -> tuple[object, ...]:
    took = attempt["ended"] and format_duration(attempt["ended"] - attempt["started"])
    return (
        attempt["number"],
        moment(attempt["started"]),
        took,
        (attempt["cause"] or {}).get("message") or _failure(attempt["failure"]),
    )


def _failure(failure: Mapping[str, Any] | None) -> str | None:
    if failure is None:
        return None
    return f"rank {failure['rank']} {_how_ended(failure)}" + (
        f": {failure['error']}" if failure["error"] else ""
    )


def _how_ended(worker: Mapping[str, Any]) -> str | None:
    return None if worker["exit_code"] is None else ending(worker["exit_code"], worker["signal"])
