"""Joining the ranks' recordings into one `Profile`, with groups and peers in global ranks."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import polars as pl

from glaunch.analysis.events import linked
from glaunch.analysis.profile import RANKS, SCHEMAS, Profile, whole_table
from glaunch.analysis.selection import Part

_MOST_RANKS = 1 << 20


def assemble(parts: list[Part], ranks: Sequence[int] | None, steps: Sequence[int] | None) -> Profile:
    tables = {
        name: whole_table(name, (part.tables.pop(name) for part in parts if name in part.tables))
        for name in SCHEMAS
    }
    main = next((part for part in parts if not part.about.is_supplement), parts[0])
    ops = _with_issued_groups(tables["ops"], tables["issued"])
    local_ranks = _reported_local_ranks(tables["links"])
    groups = _groups(tables["groups"], ops, tables["links"], tables["issued"], local_ranks)
    members = dict(groups.select("group", "members").iter_rows())
    tables |= {
        "ops": _with_global_peers(ops, members),
        "links": _with_global_ends(tables["links"], groups, local_ranks),
    }
    tables["host_events"], tables["device_events"] = linked(
        tables["host_events"], tables["device_events"], tables["steps"]
    )
    described = {
        rank: (rank, about.host, about.host_uid, about.device, path, about.processor, about.origin_ns)
        for path, _, rank, about, _ in reversed(parts)
    }
    tables["ranks"] = pl.DataFrame(sorted(described.values()), RANKS, orient="row")
    for name, frame in tables.items():
        if ranks is not None:
            frame = frame.filter(pl.col("rank").is_in(list(ranks)))
        if steps is not None and "step" in frame.columns:
            frame = frame.filter(pl.col("step").is_in(list(steps)))
        tables[name] = frame
    world_size = max(part.about.world_size or 0 for part in parts)
    return Profile(
        format=main.format,
        world_size=world_size if 0 < world_size <= _MOST_RANKS else None,
        metadata=next((part.about.metadata for part in parts if part.about.metadata), {}),
        baseline=None,
        is_input_shared=False,
        chosen_ranks=ranks,
        chosen_steps=steps,
        **tables | {"groups": groups},
    )


def with_windows(tables: dict[str, pl.DataFrame], number: int, chosen: Sequence[int] | None) -> None:
    """A window is a run of consecutive steps in recording `number`, and is named by its first step."""
    windows: dict[int, int] = {}
    steps = tables["steps"]["step"].drop_nulls() if "step" in tables.get("steps", ()) else ()
    for step in sorted(set(steps) if chosen is None else set(steps).intersection(chosen)):
        windows[step] = windows.get(step - 1, step)
    whole = pl.lit(-1 - number, pl.Int64)
    by_step = pl.col("step").replace_strict(windows, default=whole, return_dtype=pl.Int64)
    for name in tables.keys() & {"steps", "spans", "host_events", "device_events"}:
        tables[name] = tables[name].with_columns(window=by_step if "step" in tables[name].columns else whole)


def _with_issued_groups(ops: pl.DataFrame, issued: pl.DataFrame) -> pl.DataFrame:
    """gloo's traces name no group. The Flight Recorder entry that was made during the call does."""
    if issued.is_empty() or ops["call_start_us"].is_null().all():
        return ops
    entries = issued.select("rank", "time_us", issued_group="group").drop_nulls().sort("time_us")
    calls = (
        ops.select("rank", "call_start_us", "call_end_us").with_row_index().drop_nulls().sort("call_start_us")
    )
    found = calls.join_asof(
        entries,
        left_on="call_start_us",
        right_on="time_us",
        by="rank",
        strategy="forward",
        check_sortedness=False,
    ).filter(pl.col("time_us") <= pl.col("call_end_us") + 1)
    joined = ops.with_row_index().join(
        found.select("index", "issued_group"), on="index", how="left", maintain_order="left"
    )
    group = pl.when(pl.col("is_p2p")).then(pl.col("group")).otherwise(pl.coalesce("issued_group", "group"))
    return joined.with_columns(group=group).drop("index", "issued_group")


def _reported_local_ranks(links: pl.DataFrame) -> dict[str, dict[int, int]]:
    """For each group, local rank to global. A rank reports a link from its own local rank to itself."""
    known: dict[str, dict[int, int]] = defaultdict(dict)
    for group, local, rank in (
        links.filter(pl.col("src") == pl.col("dst")).select("group", "src", "rank").unique().iter_rows()
    ):
        known[group][local] = rank
    return known


def _groups(
    declared: pl.DataFrame,
    ops: pl.DataFrame,
    links: pl.DataFrame,
    issued: pl.DataFrame,
    local_ranks: dict[str, dict[int, int]],
) -> pl.DataFrame:
    seen = (
        pl.concat([frame.select("group", "rank").unique() for frame in (ops, links, issued)])
        .drop_nulls()
        .unique()
    )
    members = dict(seen.group_by("group").agg(pl.col("rank").sort()).iter_rows())
    sizes = dict(links.group_by("group").agg(pl.max_horizontal("src", "dst").max() + 1).iter_rows())
    described: dict[str, list[Any]] = {}
    unknown = [None] * (len(SCHEMAS["groups"]) - 1)
    for group, *facts in declared.drop("rank").unique(maintain_order=True).iter_rows():
        described[group] = [new or old for new, old in zip(facts, described.get(group, unknown), strict=True)]
    rows = []
    for group in sorted({*members, *described}):
        ranks, *names = described.get(group, unknown)
        inferred = _evenly_spaced(local_ranks.get(group, {}), sizes.get(group) or 0)
        known = sorted(ranks or inferred or members.get(group, []))
        rows.append((group, known, *names, bool(ranks or inferred), bool(ranks)))
    return pl.DataFrame(
        rows, {**SCHEMAS["groups"], "is_whole": pl.Boolean, "is_declared": pl.Boolean}, orient="row"
    )


def _evenly_spaced(known: dict[int, int], size: int) -> list[int]:
    """A group that links show to be larger than the ranks at hand, if those lie on one line."""
    if not 2 <= len(known) < size <= _MOST_RANKS:
        return []
    (first, first_rank), (second, second_rank) = sorted(known.items())[:2]
    stride = (second_rank - first_rank) // (second - first)
    ranks = [first_rank + (local - first) * stride for local in range(size)]
    return (
        ranks if stride > 0 and ranks[0] >= 0 and all(ranks[n] == rank for n, rank in known.items()) else []
    )


def _with_global_ends(
    links: pl.DataFrame, groups: pl.DataFrame, local_ranks: dict[str, dict[int, int]]
) -> pl.DataFrame:
    """An end that cannot be mapped becomes null."""
    used = set(links["group"].unique())
    rows = [
        (group, local, rank)
        for group, members, is_whole in groups.select("group", "members", "is_whole").iter_rows()
        if group in used
        for local, rank in (enumerate(members) if is_whole else local_ranks.get(group, {}).items())
    ]
    mapping = pl.DataFrame(rows, {"group": pl.String, "local": pl.Int64, "global": pl.Int64}, orient="row")
    for end in ("src", "dst"):
        links = links.join(
            mapping, left_on=["group", end], right_on=["group", "local"], how="left", maintain_order="left"
        )
        links = links.with_columns(pl.col("global").alias(end)).drop("global")
    return links


def _with_global_peers(ops: pl.DataFrame, members: dict[str, list[int]]) -> pl.DataFrame:
    """Where the group is unknown, a peer is known if all of the rank's groups that could hold it agree."""
    rows = []
    for rank, group, local in ops.select("rank", "group", "peer").drop_nulls("peer").unique().iter_rows():
        possible = (
            [members.get(group, [])] if group else [ranks for ranks in members.values() if rank in ranks]
        )
        peers = {ranks[local] for ranks in possible if 0 <= local < len(ranks)} - {rank}
        rows.append((rank, group, local, peers.pop() if len(peers) == 1 else None))
    if not rows:
        return ops
    schema = {"rank": pl.Int64, "group": pl.String, "peer": pl.Int64, "global": pl.Int64}
    mapping = pl.DataFrame(rows, schema, orient="row")
    joined = ops.join(
        mapping, on=["rank", "group", "peer"], how="left", nulls_equal=True, maintain_order="left"
    )
    return joined.with_columns(peer="global").drop("global")
