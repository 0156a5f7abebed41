"""Expressions and words that several recipes use."""

from collections.abc import Iterable, Mapping

import polars as pl
from polars import col

import glaunch

Tables = Mapping[str, pl.DataFrame]

# What every mode of msprof-analyze gives.
BASICS = ("communication_groups", "step_time", "host_info", "base_info")


def gb_per_s(size: pl.Expr, time: pl.Expr) -> pl.Expr:
    return pl.when(time > 0).then(size / time / 1e3)


def total(name: str) -> pl.Expr:
    """A sum that is null, and not 0, where nothing is known."""
    return pl.when(col(name).count() > 0).then(col(name).sum()).alias(name)


def statistics(name: str) -> list[pl.Expr]:
    values = col(name)
    measures = {
        "mean": values.mean(),
        "std": values.std(),
        "min": values.min(),
        "max": values.max(),
        "sum": values.sum(),
    }
    measures |= {
        key: values.quantile(part, "linear") for key, part in (("q1", 0.25), ("median", 0.5), ("q3", 0.75))
    }
    return [
        pl.len().cast(pl.Int64).alias("count"),
        *(measure.alias(f"{key}_us") for key, measure in measures.items()),
    ]


def step_lengths(profile: glaunch.Profile) -> dict[int | None, float]:
    """How long each step took. A profile without steps is one step."""
    length = pl.coalesce("duration_us", col("stage_us") + col("bubble_us").fill_null(0))
    if lengths := dict(
        profile.steps.group_by("step").agg(length.median()).drop_nulls("duration_us").iter_rows()
    ):
        return lengths
    extent = ((col("start_us") + col("duration_us")).max() - col("start_us").min()).alias("extent")
    return dict(
        profile.ops.group_by("rank", "step").agg(extent).group_by("step").agg(col("extent").max()).iter_rows()
    )


def duration(microseconds: float) -> str:
    value, unit = next(
        ((microseconds / size, unit) for size, unit in ((1e6, "s"), (1e3, "ms")) if microseconds >= size),
        (microseconds, "us"),
    )
    return f"{value:.0f} {unit}" if value >= 10 else f"{value:.1f} {unit}"


def named(ranks: Iterable[int]) -> str:
    ranks = list(ranks)
    return f"rank{'s' * (len(ranks) != 1)} {glaunch.format_cpu_list(ranks)}"
