"""The rank that never issued the collective in which others wait."""

from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import polars as pl
from polars import col

import glaunch
from glaunch_plugins.communication.common import Tables, named

# In the others, ranks may rightly give different sizes.
_SAME_SIZE = ("all_reduce", "broadcast", "reduce", "reduce_scatter")


class _Stall(NamedTuple):
    group: str
    seq: int
    name: str
    waiting: list[int]
    at_fault: list[int]
    fault: str


class Hang(glaunch.Recipe):
    """From Flight Recorder dumps: the collective that ranks are stuck in, and who has not joined it."""

    name = "hang"

    def run(self, profile: glaunch.Profile, tables: Tables) -> glaunch.RecipeResult:
        stalls = [stall for stall in _stalls(profile) if stall.at_fault]
        # A rank that is itself waiting elsewhere is not the cause, unless all wait for each other.
        blocked = {rank for stall in stalls for rank in stall.waiting}
        roots = [
            stall._replace(at_fault=free)
            for stall in stalls
            if (free := sorted(set(stall.at_fault) - blocked))
        ]
        findings = [
            glaunch.Finding(
                kind="hang",
                ranks=stall.at_fault,
                message=f"{named(stall.at_fault)} {stall.fault} {stall.name} number {stall.seq} "
                f"of group {stall.group}, which holds up {named(stall.waiting)}",
            )
            for stall in roots or stalls
        ]
        schema: dict[str, Any] = {
            "group": pl.String,
            "seq": pl.Int64,
            "name": pl.String,
            "waiting": pl.List(pl.Int64),
            "at_fault": pl.List(pl.Int64),
        }
        table = pl.DataFrame([stall[:5] for stall in stalls], schema, orient="row")
        return glaunch.RecipeResult(tables={"hang": table}, findings=findings)


def _stalls(profile: glaunch.Profile) -> Iterator[_Stall]:
    issued = profile.issued
    dumped = set(issued["rank"].unique())
    members = dict(profile.groups.select("group", "members").iter_rows())
    for group, seq in (
        issued.filter("is_pending").group_by("group").agg(col("seq").min()).sort("group").iter_rows()
    ):
        own = issued.filter(col("group") == group)
        reached = dict(own.group_by("rank").agg(col("seq").max()).iter_rows())
        calls = own.filter(col("seq") == seq).unique("rank").sort("rank")
        waiting = calls.filter("is_pending")["rank"].to_list()
        ranks = set(members[group]) | (dumped if group == "0" else set())
        if profile.chosen_ranks is not None:
            ranks &= set(profile.chosen_ranks)
        forms = {
            rank: (name, size if name in _SAME_SIZE else None)
            for rank, name, size in calls.select("rank", "name", "bytes").iter_rows()
        }
        usual, agreeing = Counter(forms.values()).most_common(1)[0]
        if behind := sorted(rank for rank in ranks & dumped if reached.get(rank, 0) < seq):
            yield _Stall(group, seq, usual[0], waiting, behind, "never issued")
        elif agreeing < len(forms):
            odd = [rank for rank, form in forms.items() if form != usual or 2 * agreeing <= len(forms)]
            yield _Stall(group, seq, usual[0], waiting, odd, "issued another call or size than the rest as")
        else:
            yield _Stall(
                group, seq, usual[0], waiting, sorted(ranks - dumped), "left no dump, and may not have issued"
            )
