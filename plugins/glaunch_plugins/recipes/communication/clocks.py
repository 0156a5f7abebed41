"""One clock for all ranks. The ranks of a collective end it together, which shows how far their clocks differ."""

import polars as pl
from polars import col, lit

import glaunch
from glaunch_plugins.recipes.common import Tables


class ClockOffsets(glaunch.Recipe):
    """How far each rank's clock is ahead of the first rank's."""

    name = "clock_offsets"
    needs = ("waits",)
    reads = ()

    def run(self, profile: glaunch.Profile, tables: Tables) -> glaunch.RecipeResult:
        # The ranks of one host share a clock.
        ranks = profile.ranks.select(
            "rank", "origin_ns", clock=pl.coalesce("host_uid", "host", col("rank").cast(pl.String))
        )
        known = ranks.head(1).select("clock", offset_us=lit(0.0))
        if ranks["clock"].n_unique() > 1:
            ends = tables["_matched"].select(
                "collective", "rank", end_us=col("start_us") + col("duration_us")
            )
            known = _spread(known, ends.drop_nulls().join(ranks.select("rank", "clock"), on="rank"))
        offsets = ranks.join(known, on="clock", how="left", maintain_order="left")
        origin = col("origin_ns").fill_null(0)
        shifts = offsets.select(
            "rank", origin, shift_us=(origin - origin.first()) / 1e3 - col("offset_us").fill_null(0)
        )
        return glaunch.RecipeResult(
            tables={"clock_offsets": offsets.select("rank", "offset_us"), "_clocks": shifts}
        )


def _spread(known: pl.DataFrame, ends: pl.DataFrame) -> pl.DataFrame:
    """From the clocks that are known to those that share a collective with them, and so on."""
    while True:
        true = (
            ends.join(known, on="clock")
            .group_by("collective")
            .agg(true=(col("end_us") - col("offset_us")).median())
        )
        unknown = ends.join(known, on="clock", how="anti").join(true, on="collective")
        if unknown.is_empty():
            return known
        found = unknown.group_by("clock").agg(offset_us=(col("end_us") - col("true")).median())
        known = pl.concat([known, found])
