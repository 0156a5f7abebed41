"""Tying events together: each to its step and the event around it, and a kernel to its launch and operator."""

import polars as pl
from polars import col

_ROUNDING_US = 0.002
_MOST_BETWEEN = 3
"""Annotations and other runtime calls, between a launch and its operator."""


def linked(
    host: pl.DataFrame, device: pl.DataFrame, steps: pl.DataFrame
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """What a reader has filled in itself is kept."""
    if host.height:
        host = _nested(_in_steps(host, col("start_us"), steps))
        device = _with_launches(device, host)
        host = host.drop("parent")
    if device.height:
        device = _in_steps(device, pl.coalesce("launch_start_us", "start_us"), steps)
    return host, device


def _in_steps(events: pl.DataFrame, time: pl.Expr, steps: pl.DataFrame) -> pl.DataFrame:
    """A step lasts until the next one begins. The result is in the order of `time`."""
    ends = (col("start_us") + col("duration_us")).max().over("rank", "window")
    marks = steps.drop_nulls("start_us").select(
        "rank", time="start_us", found_step="step", found_window="window", end=ends
    )
    found = (
        events.with_columns(time=time)
        .sort("time", maintain_order=True)
        .join_asof(marks.sort("time"), on="time", by="rank", check_sortedness=False)
    )
    is_inside = col("time") <= col("end")
    return found.with_columns(
        pl.coalesce(pl.when(is_inside).then(f"found_{name}"), name).alias(name) for name in ("step", "window")
    ).select(events.columns)


def _nested(host: pl.DataFrame) -> pl.DataFrame:
    """Adds `parent`, the row of the event around each on its thread, and fills in `self_us`."""
    # An event's depth is how many have begun before it, less how many have ended.
    thread = ("rank", "thread")
    begin = col("start_us") - col("start_us").min()
    host = host.sort(
        *thread, "start_us", "duration_us", descending=[False, False, False, True], maintain_order=True
    )
    times = host.select(
        track=pl.struct(thread).rle_id(),
        begin=begin,
        end=begin + (col("duration_us") - _ROUNDING_US).clip(_ROUNDING_US / 4),
        duration_us="duration_us",
    ).with_row_index("row")
    ended = col("end").sort().search_sorted(col("begin"), side="right")
    times = times.with_columns(depth=(pl.int_range(pl.len()) - ended).over("track"))
    outer = times.select(parent="row", depth=col("depth") + 1, parent_end="end")
    times = times.join_asof(outer, left_on="row", right_on="parent", by="depth", check_sortedness=False)
    times = times.with_columns(parent=pl.when(col("begin") < col("parent_end")).then("parent"))
    inner = times.drop_nulls("parent").group_by("parent").agg(col("duration_us").sum())
    children = pl.zeros(host.height, pl.Float64, eager=True).scatter(inner["parent"], inner["duration_us"])
    return host.with_columns(parent=times["parent"], self_us=(col("duration_us") - children).clip(0))


def _with_launches(device: pl.DataFrame, host: pl.DataFrame) -> pl.DataFrame:
    if device.is_empty():
        return device
    operator = col("parent")
    for _ in range(_MOST_BETWEEN):
        is_operator = (col("kind") == "operator").gather(operator)
        host = host.with_columns(
            above=pl.when(is_operator).then(operator).otherwise(col("parent").gather(operator))
        )
        operator = col("above")
    operator = pl.when((col("kind") == "operator").gather(operator)).then(operator)
    end = col("start_us") + col("duration_us")
    found = {
        "launch": col("name"),
        "launch_start_us": col("start_us"),
        "launch_end_us": end,
        "thread": col("thread"),
        "operator": col("name").gather(operator),
        "operator_start_us": col("start_us").gather(operator),
        "operator_end_us": end.gather(operator),
        "shapes": col("shapes").gather(operator),
    }
    launches = (
        host.select("rank", "correlation", "kind", **{f"found_{key}": value for key, value in found.items()})
        .filter(col("kind") == "runtime", col("correlation").is_not_null())
        .drop("kind")
        .unique(["rank", "correlation"], keep="first")
    )
    joined = device.join(launches, on=["rank", "correlation"], how="left", maintain_order="left")
    return joined.with_columns(pl.coalesce(key, f"found_{key}") for key in found).select(device.columns)
