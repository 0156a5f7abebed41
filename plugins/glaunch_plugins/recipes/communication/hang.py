"""The ranks that others wait for, by their Flight Recorders."""

import json
from typing import Any

import polars as pl
from polars import col

import glaunch
from glaunch_plugins.recipes.common import Tables, named

_SCHEMA: dict[str, Any] = {
    "group": pl.String,
    "seq": pl.Int64,
    "name": pl.String,
    "waiting": pl.List(pl.Int64),
    "at_fault": pl.List(pl.Int64),
}


class Hang(glaunch.Recipe):
    """From Flight Recorder dumps: the collective that ranks are stuck in, and who has not joined it."""

    name = "hang"
    reads = ()

    def run(self, profile: glaunch.Profile, tables: Tables) -> glaunch.RecipeResult:
        calls = _from_issued(profile) | {
            rank: json.loads(text) for rank, text in profile.recorders.iter_rows()
        }
        members = dict(profile.groups.select("group", "members").iter_rows())
        members["0"] = sorted({*members.get("0", ()), *calls})
        # A rank that --ranks leaves out may be waiting too.
        left_out = {r for ranks in members.values() for r in ranks} - set(profile.chosen_ranks or ())
        culprits = glaunch.find_culprits(calls, members, left_out if profile.chosen_ranks is not None else ())
        findings = [
            glaunch.Finding(kind="hang", ranks=found.ranks, message=_message(found)) for found in culprits
        ]
        if not findings and (waiting := sorted(rank for rank, own in calls.items() if own["pending"])):
            message = (
                f"calls are pending on {named(waiting)}, and no rank is known to be at fault. If the job hung, "
                "suspect the network, or a kernel that never ends"
            )
            findings.append(glaunch.Finding(kind="hang", ranks=[], message=message))
        rows = [(c.call["group"], c.call["number"], c.call["name"], c.waiting, c.ranks) for c in culprits]
        return glaunch.RecipeResult(
            tables={"hang": pl.DataFrame(rows, _SCHEMA, orient="row")}, findings=findings
        )


def _message(found: glaunch.Culprit) -> str:
    if not found.ranks:
        return f"the ranks disagree, and none stands out: some are {found.why}"
    why = found.why.replace("silent,", "without a dump,") if found.fault == "unknown" else found.why
    held_up = f", which holds up {named(found.waiting)}" if found.waiting else ""
    return f"the job waits for {named(found.ranks)}, {why}{held_up}"


def _from_issued(profile: glaunch.Profile) -> dict[int, dict[str, Any]]:
    """For a reader that gives only that table."""
    issued = profile.issued.join(profile.recorders, on="rank", how="anti")
    calls: dict[int, dict[str, Any]] = {}
    for rank, group, last in issued.group_by("rank", "group").agg(col("seq").max()).iter_rows():
        own = calls.setdefault(rank, {"groups": {}, "pending": [], "is_whole": True})
        own["groups"][group] = {"issued": last, "counted": None, "description": None, "has_p2p": False}
    first = issued.filter("is_pending").sort("seq").unique(["rank", "group"], keep="first").sort("time_us")
    for rank, group, seq, name, size in first.select("rank", "group", "seq", "name", "bytes").iter_rows():
        calls[rank]["pending"].append(
            {"group": group, "number": seq, "name": name, "sizes": [[size or 0]], "is_p2p": False}
        )
    return calls
