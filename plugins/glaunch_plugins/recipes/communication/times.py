"""Communication time and bandwidth for each operation, and their sums."""

import polars as pl
from polars import col

import glaunch
from glaunch_plugins.recipes.common import BASICS, PartOf, Tables, gb_per_s, rank_batches, total

_TIMES = ("duration_us", "transit_us", "wait_us", "sync_us", "idle_us")
_SUMMED_BY = ("step", "rank", "group")


class CommunicationTime(glaunch.Recipe):
    """Each operation's time, waiting and bandwidth on each rank, with sums by step and group."""

    name = "communication_time"
    needs = ("waits", *BASICS)

    def run(self, profile: glaunch.Profile, tables: Tables) -> glaunch.RecipeResult:
        # A profiler's own split is kept. Where there is none, it comes from comparing the ranks.
        paired = tables["_matched"].drop_nulls("group").select("op", "waited_us", "transfer_us")
        ops = (
            profile.ops.with_row_index("op")
            .join(paired, on="op", how="left", maintain_order="left")
            .with_columns(
                transit_us=pl.coalesce("transit_us", "transfer_us"),
                wait_us=pl.coalesce("wait_us", "waited_us"),
            )
            .select(*_SUMMED_BY, "name", "kind", "bytes", "peer", "start_us", *_TIMES)
        )
        sums = pl.concat(
            some.group_by(_SUMMED_BY, maintain_order=True).agg(map(total, _TIMES))
            for some in rank_batches(ops)
        )
        transfers = (
            profile.transfers if profile.transfers.height else _whole_transfers(ops, profile.transfers)
        )
        moved = pl.concat(
            _summed_transfers(some, has_packets=profile.transfers.height > 0)
            for some in rank_batches(transfers)
        )
        return glaunch.RecipeResult(
            tables={
                "communication_time": _with_ratios(ops),
                "communication_time_sum": _with_ratios(sums),
                "bandwidth": _with_bandwidth(transfers),
                "bandwidth_sum": _with_bandwidth(moved.sort(*_SUMMED_BY, "transport", "packet_bytes")),
            }
        )


class CommunicationTimeSum(PartOf):
    """msprof-analyze's mode for the sums of communication_time."""

    name = "communication_time_sum"
    needs = ("communication_time",)


def _with_ratios(frame: pl.DataFrame) -> pl.DataFrame:
    ratios = {
        f"{name}_ratio": col(f"{name}_us") / (col(f"{name}_us") + col("transit_us"))
        for name in ("wait", "sync")
    }
    return frame.with_columns(**ratios)


def _with_bandwidth(frame: pl.DataFrame) -> pl.DataFrame:
    return frame.with_columns(gb_per_s=gb_per_s(col("bytes"), col("transit_us")))


def _whole_transfers(ops: pl.DataFrame, empty: pl.DataFrame) -> pl.DataFrame:
    """For a profile that knows no transports or packets."""
    known = ops.drop_nulls(["bytes", "transit_us"]).select(
        *_SUMMED_BY, "name", col("bytes").cast(pl.Float64), "transit_us"
    )
    return pl.concat([empty, known], how="diagonal")


def _summed_transfers(transfers: pl.DataFrame, has_packets: bool) -> pl.DataFrame:
    """Transports are never added together: SDMA repeats the traffic of HCCS."""
    keys = [*_SUMMED_BY, "transport"]
    # There is a row for each packet size, and each repeats its operation's bytes and time.
    once = transfers.unique([*keys, "name"]) if has_packets else transfers
    moved = once.group_by(keys).agg(total("bytes"), total("transit_us"))
    packets = (
        transfers.drop_nulls("packet_bytes")
        .group_by(*keys, "packet_bytes")
        .agg(total("packets"), total("packets_us"))
    )
    return moved.join(packets, on=keys, how="left", nulls_equal=True)
