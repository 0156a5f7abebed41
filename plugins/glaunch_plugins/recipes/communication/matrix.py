"""What each rank sent to each other."""

import polars as pl
from polars import col, lit

import glaunch
from glaunch_plugins.recipes.common import BASICS, PartOf, Tables, gb_per_s, total

_ENDS = ("src", "dst")
# The part of a rank's input that it sends to the next, in a ring of n ranks.
_RING_SHARES = {
    "all_reduce": 2 * (col("size") - 1) / col("size"),
    "reduce_scatter": (col("size") - 1) / col("size"),
    "all_gather": col("size") - 1,
}


def without_samples(links: pl.DataFrame) -> pl.DataFrame:
    """Ascend also lists single operations as samples, whose traffic its totals already hold."""
    return links.filter(~col("name").str.contains(r"-(top|middle|bottom)\d*$"))


class CommunicationMatrix(glaunch.Recipe):
    """Bytes, time and bandwidth between each pair of ranks, with sums by step and group."""

    name = "communication_matrix"
    needs = BASICS
    reads = ()

    def run(self, profile: glaunch.Profile, tables: Tables) -> glaunch.RecipeResult:
        links = profile.links.with_columns(basis=lit("measured"))
        if links.is_empty():
            links = pl.concat([links, *_from_operations(profile)], how="diagonal_relaxed")
        unmapped = links.filter(col("src").is_null() | col("dst").is_null())
        matrix = _summed(links.drop_nulls(_ENDS), "name", col("example").drop_nulls().first())
        why = "the ranks at their ends are unknown"
        return glaunch.RecipeResult(
            tables={"matrix": matrix, "matrix_sum": _summed(without_samples(matrix))},
            skipped=[(f"{unmapped.height} rows of the matrix", why)] if unmapped.height else [],
        )


class CommunicationMatrixSum(PartOf):
    """msprof-analyze's mode for the sums of communication_matrix."""

    name = "communication_matrix_sum"
    needs = ("communication_matrix",)


def _summed(links: pl.DataFrame, also_by: str | None = None, *also: pl.Expr) -> pl.DataFrame:
    keys = ["step", "group", *([also_by] if also_by else []), *_ENDS, "basis"]
    sums = links.group_by(keys).agg(col("transport").first(), total("bytes"), total("transit_us"), *also)
    return sums.with_columns(gb_per_s=gb_per_s(col("bytes"), col("transit_us"))).sort(keys)


def _from_operations(profile: glaunch.Profile) -> list[pl.DataFrame]:
    """Sends and listed splits are counted. Traces do not record the route of the rest, so that is a model."""
    ops = profile.ops.drop_nulls("bytes").select(
        "step", "group", "kind", "bytes", "peer", "splits", src="rank"
    )
    groups = profile.groups.select("group", dst="members", size=col("members").list.len())
    members = groups.with_columns(local=pl.int_ranges("size")).explode("dst", "local")

    def rows(frame: pl.DataFrame, size: pl.Expr, basis: str) -> pl.DataFrame:
        return frame.select(
            "step",
            "group",
            *_ENDS,
            name=pl.format("{}-total", "kind"),
            bytes=size.cast(pl.Float64),
            basis=lit(basis),
        )

    sends = ops.filter(col("kind") == "send").with_columns(dst="peer")
    listed = (
        ops.drop_nulls("splits")
        .with_columns(local=pl.int_ranges(col("splits").list.len()))
        .explode("splits", "local")
    )
    totals = (
        ops.filter(col("splits").is_null()).group_by("step", "group", "kind", "src").agg(col("bytes").sum())
    )
    even = totals.filter(col("kind") == "all_to_all").join(members, on="group")
    own = members.select("group", src="dst", local=(col("local") + 1) % col("size"))
    ring = totals.join(own, on=["group", "src"]).join(members, on=["group", "local"]).filter(col("size") > 1)
    return [
        rows(sends, col("bytes"), "counted"),
        rows(listed.join(members, on=["group", "local"]), col("splits"), "counted"),
        rows(even, col("bytes") / col("size"), "model"),
        *(
            rows(ring.filter(col("kind") == kind), col("bytes") * share, "model")
            for kind, share in _RING_SHARES.items()
        ),
    ]
