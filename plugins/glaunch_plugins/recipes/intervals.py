"""Arithmetic on tables of intervals, which have `rank`, `start_us` and `end_us`."""

from collections.abc import Sequence

import polars as pl
from polars import col


def with_ends(events: pl.DataFrame) -> pl.DataFrame:
    return events.with_columns(end_us=col("start_us") + col("duration_us"))


def merged(intervals: pl.DataFrame, keys: Sequence[str] = ("rank",)) -> pl.DataFrame:
    """Their union for each value of `keys`, in the order of time."""
    own = intervals.select(*keys, "start_us", "end_us").sort("start_us")
    reach = col("end_us").cum_max()
    begins = (col("start_us") > reach.shift(1)).fill_null(True)
    pieces = own.group_by(keys).agg(
        col("start_us").filter(begins), reach.filter(begins.shift(-1, fill_value=True))
    )
    return pieces.explode("start_us", "end_us").sort("start_us")


def with_overlap(intervals: pl.DataFrame, cover: pl.DataFrame, name: str) -> pl.DataFrame:
    """Adds how much of each interval lies under its rank's `cover`."""
    if cover.is_empty() or intervals.is_empty():
        return intervals.with_columns(pl.lit(0.0).alias(name))
    length = col("end_us") - col("start_us")
    pieces = merged(cover).select(
        "rank", begun="start_us", length=length, before=(length.cum_sum() - length).over("rank")
    )

    def covered_until(time: str) -> pl.Series:
        found = nearest(intervals, time, pieces, "begun")
        inside = pl.min_horizontal(intervals[time] - col("begun"), "length")
        return found.select((col("before") + inside).fill_null(0)).to_series()

    return intervals.with_columns((covered_until("end_us") - covered_until("start_us")).alias(name))


def nearest(
    rows: pl.DataFrame,
    time: str,
    others: pl.DataFrame,
    their_time: str,
    *,
    after: bool = False,
    by: Sequence[str] = ("rank",),
) -> pl.DataFrame:
    """For each row, in their order: the last of `others` at or before it, or the first at or after it."""
    asked = rows.select(*by, asked=time).with_row_index("asking").sort("asked")
    found = asked.join_asof(
        others.drop_nulls(their_time).sort(their_time, maintain_order=True),
        left_on="asked",
        right_on=their_time,
        by=by,
        strategy="forward" if after else "backward",
        check_sortedness=False,
    )
    return found.sort("asking").drop("asking", "asked", *by)


def enclosing_names(rows: pl.DataFrame, time: str, ranges: pl.DataFrame) -> pl.Series:
    """For each row, the names of the nested `ranges` that hold its time, from the outermost in."""
    ordered = ranges.sort("start_us", "end_us", descending=[False, True])
    ended = col("end_us").sort().search_sorted(col("start_us"), side="right")
    ordered = ordered.with_columns(depth=(pl.int_range(pl.len()) - ended).over("rank"))
    names = [pl.Series("none", [None], pl.String).new_from_index(0, rows.height)]
    for (depth,), level in sorted(ordered.partition_by("depth", as_dict=True).items()):
        found = nearest(rows, time, level.select("rank", "name", "start_us", "end_us"), "start_us")
        names.append(
            found.select(pl.when(col("end_us") >= rows[time]).then("name").alias(str(depth))).to_series()
        )
    return pl.DataFrame(names).select(pl.concat_list(pl.all()).list.drop_nulls()).to_series()


def levels(starts: pl.DataFrame, ends: pl.DataFrame, keys: Sequence[str]) -> pl.DataFrame:
    """The sum of `amount` that is under way after each start and end, as `level`, and how long it `lasts_us`."""
    changes = pl.concat([starts, ends.with_columns(-col("amount"))]).sort("time_us", maintain_order=True)
    return changes.with_columns(
        level=col("amount").cum_sum().over(keys),
        lasts_us=(col("time_us").shift(-1) - col("time_us")).over(keys).fill_null(0),
    )
