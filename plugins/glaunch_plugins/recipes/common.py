"""Expressions and words that several recipes use."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise

import polars as pl
from polars import col

import glaunch

Tables = Mapping[str, pl.DataFrame]

# What every mode of msprof-analyze gives.
BASICS = ("communication_groups", "step_time", "host_info", "base_info")


EVENTS = ("host_events", "device_events")
KERNELS = "a profile with a device's kernels"
IS_KERNEL = col("kind").is_in(["compute", "communication", "copy"])
"""Of `device_events`: the work, without annotations and markers."""
REPEATED = 0.75
"""The part of the steps in which a fault must show."""
FEWEST_STEPS = 3
_ROWS_AT_ONCE = 100_000


class PartOf(glaunch.Recipe):
    """A mode of msprof-analyze whose tables are among those of the recipe that it needs."""

    reads = ()

    def run(self, profile: glaunch.Profile, tables: Tables) -> glaunch.RecipeResult:
        return glaunch.RecipeResult()


def rank_batches(frame: pl.DataFrame) -> list[pl.DataFrame]:
    """Slices of whole ranks, at least one. Grouping by texts takes several times the memory of the rows."""
    frame = frame if frame["rank"].is_sorted() else frame.sort("rank", maintain_order=True)
    starts = frame["rank"].search_sorted(frame["rank"].gather_every(_ROWS_AT_ONCE), side="left")
    return [frame[start:end] for start, end in pairwise([*sorted({0, *starts}), frame.height])]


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


def durations(events: pl.DataFrame, *keys: str, **more_keys: pl.Expr) -> pl.DataFrame:
    """As a list for each rank and key, which is small and still gives exact quartiles over all ranks."""
    return events.group_by("rank", *keys, maintain_order=False, **more_keys).agg("duration_us")


def aggregated(
    listed: pl.DataFrame, keys: Sequence[str], *measures: pl.Expr, **named: pl.Expr
) -> pl.DataFrame:
    """Of `durations`. A number stands for the keys meanwhile, since a kernel's name can take a kilobyte."""
    numbered = listed.with_row_index("key").with_columns(col("key").first().over(keys))
    found = (
        numbered.select("key", "duration_us").explode("duration_us").group_by("key").agg(*measures, **named)
    )
    return listed.select(keys)[found["key"]].hstack(found.drop("key"))


def summarized(listed: pl.DataFrame, *keys: str) -> pl.DataFrame:
    """The statistics of `durations`, the largest sum first."""
    return aggregated(listed, keys, *statistics("duration_us")).sort(-col("sum_us"), *keys)


def in_nanoseconds() -> list[pl.Expr]:
    """`statistics` under msprof-analyze's names."""
    names = ("Mean", "Std", "Min", "Q1", "Median", "Q3", "Max", "Sum")
    times = ((col(f"{name.lower()}_us") * 1e3).alias(f"{name}Ns") for name in names)
    return [col("count").alias("Count"), *times]


def nanoseconds(microseconds: pl.Expr) -> pl.Expr:
    return (microseconds * 1e3).round().cast(pl.Int64, strict=False)


def time_of_day(name: str) -> pl.Expr:
    """Microseconds since the epoch as text, since a float cannot hold them."""
    time = col("origin_ns") + nanoseconds(col(name))
    return pl.format("{}.{}", time // 1000, (time % 1000).cast(pl.String).str.zfill(3))


def is_on_cpu(profile: glaunch.Profile) -> bool:
    return bool((profile.ranks["processor"] == "CPU").any())


def parallelism(description: pl.Expr) -> pl.Expr:
    """The kind of parallelism that a group's name tells, in the words of Megatron, DeviceMesh and MindSpeed."""
    words = {
        "edp": r"^(edp|dp_modulo_exp)|expert_data",
        "ep": r"(^|_)(ep|exp)($|_)|expert",
        "dp": r"(^|_)(f?s?dp|ddp|shard|replicate)($|_)|data_parallel",
        "tp": r"(^|_)tp($|_)|tensor",
        "pp": r"(^|_)pp($|_)|pipe",
        "cp": r"(^|_)cp($|_)|context",
        "default": r"^default",
    }
    name = description.str.to_lowercase()
    kinds = (pl.when(name.str.contains(pattern)).then(pl.lit(kind)) for kind, pattern in words.items())
    return pl.coalesce(*kinds, description, pl.lit("unnamed"))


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
