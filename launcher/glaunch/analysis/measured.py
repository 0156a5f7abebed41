"""A run's always-on measurements, as tables of a `Profile`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import polars as pl

from glaunch.analysis.profile import RANKS, SCHEMAS, Profile, whole_table

FORMAT = "measurements"
"""That of a `Profile` that has nothing else."""


def with_measurements(
    profile: Profile | None, measured: Mapping[str, Any], ranks: Sequence[int] | None
) -> Profile:
    """`measured` is the run's snapshot, with its stored `history` if it has one."""
    history = measured.get("history") or {"columns": [], "buckets": [], "lines": []}
    rows = {
        "history": [
            {"rank": int(rank), "time": bucket["end"], "attempt": bucket["attempt"]}
            | dict(zip(history["columns"], own, strict=True))
            for bucket in history["buckets"]
            for rank, own in bucket["ranks"].items()
        ],
        "lines": [dict(zip(("rank", *SCHEMAS["lines"]), line, strict=True)) for line in history["lines"]],
    }
    is_chosen = pl.lit(True) if ranks is None else pl.col("rank").is_in(list(ranks))
    tables: dict[str, Any] = {
        name: pl.DataFrame(own, {"rank": pl.Int64, **SCHEMAS[name]}).filter(is_chosen)
        for name, own in rows.items()
    }
    if profile:
        return replace(profile, is_input_shared=history.get("is_input_shared", False), **tables)
    hosts = pl.DataFrame([{"rank": row["rank"], "host": row["host"]} for row in measured["ranks"]], RANKS)
    empty: dict[str, Any] = {name: whole_table(name, ()) for name in SCHEMAS}
    empty["groups"] = empty["groups"].drop("rank").with_columns(is_whole=False, is_declared=False).clear()
    return Profile(
        format=FORMAT, world_size=None, chosen_ranks=ranks, ranks=hosts.filter(is_chosen), **(empty | tables)
    )
