"""Why a device is idle."""

from typing import Any

import polars as pl
from polars import col, lit

import glaunch
from glaunch_plugins.recipes.causes.phases import IS_GC, IS_INPUT
from glaunch_plugins.recipes.common import EVENTS, KERNELS, Tables, time_of_day
from glaunch_plugins.recipes.device.kernels import kernels_of
from glaunch_plugins.recipes.intervals import merged, nearest, with_ends, with_overlap

BACK_TO_BACK_US = 30
_CAUSES = {"host_wait": "host", "kernel_wait": "between kernels", "other": "dependencies"}
_MOST_GAPS = 10
_GROWTH_US = 50


def gaps(kernels: pl.DataFrame, *keys: str) -> pl.DataFrame:
    """The time before each kernel in which none with the same keys ran."""
    reach = col("end_us").cum_max().shift(1).over("rank", "window", *keys)
    own = kernels.select("rank", "window", *keys, "start_us", "end_us", "launch_start_us").sort("start_us")
    own = own.with_columns(start_us=reach, end_us="start_us").filter(col("end_us") > col("start_us"))
    length = col("end_us") - col("start_us")
    category = (
        pl.when(col("launch_start_us") > col("start_us")).then(lit("host_wait"))
        .when(length < BACK_TO_BACK_US).then(lit("kernel_wait"))
        .otherwise(lit("other"))
    )  # fmt: skip
    return own.with_columns(idle_us=length, category=category)


class IdleTime(glaunch.Recipe):
    """Why each device and each stream is idle: input, garbage collection, the host, or gaps between kernels."""

    name = "idle_time"
    reads = EVENTS
    input = KERNELS

    def reduce(self, profile: glaunch.Profile) -> Tables:
        if (kernels := kernels_of(profile)).is_empty():
            return {}
        ranges = with_ends(profile.host_events.filter(col("kind") == "annotation"))
        whole = with_overlap(gaps(kernels), ranges.filter(IS_GC), "gc_us")
        whole = with_overlap(whole, ranges.filter(IS_GC | IS_INPUT), "either_us")
        parts = (
            (lit("garbage collection"), col("gc_us")),
            (lit("input"), col("either_us") - col("gc_us")),
            (col("category").replace(_CAUSES), col("idle_us") - col("either_us")),
        )
        causes = pl.concat(whole.select("rank", cause=cause, idle_us=time) for cause, time in parts)
        streams = gaps(kernels, "stream").select("rank", "stream", "category", "idle_us")
        return {"idle_causes": _summed(causes), "idle_time": _summed(streams)}

    def run(self, profile: glaunch.Profile, tables: Tables) -> glaunch.RecipeResult:
        wholes = {"idle_causes": ["rank"], "idle_time": ["rank", "stream"]}
        made = {
            name: _summed(own).with_columns(share=col("idle_us") / col("idle_us").sum().over(wholes[name]))
            for name, own in tables.items()
        }
        return glaunch.RecipeResult(tables=made)


def _summed(times: pl.DataFrame) -> pl.DataFrame:
    keys = times.columns[:-1]
    return times.group_by(keys).sum().filter(col("idle_us") > 0).sort(keys)


class FreeAnalysis(glaunch.Recipe):
    """The ten longest gaps on each device, each with its reason."""

    name = "free_analysis"
    reads = EVENTS
    input = KERNELS

    def reduce(self, profile: glaunch.Profile) -> Tables:
        tasks = with_ends(profile.device_events.filter(col("kind") != "annotation"))
        if tasks.is_empty():
            return {}
        busy = tasks.filter(col("kind").is_in(["compute", "communication"]))
        longest = gaps(busy).filter(
            col("idle_us").rank("ordinal", descending=True).over("rank") <= _MOST_GAPS
        )
        longest = longest.select("rank", "start_us", "end_us", "idle_us").with_row_index("gap")
        inside = _tasks_inside(longest, tasks.filter(col("kind").is_in(["copy", "other"])))
        launched = tasks.filter(col("stream") != -1)
        return {"gaps": _with_neighbours(longest, launched).join(inside, on="gap", how="left").drop("gap")}

    def run(self, profile: glaunch.Profile, tables: Tables) -> glaunch.RecipeResult:
        if "gaps" not in tables:
            return glaunch.RecipeResult()
        own = (
            tables["gaps"]
            .join(profile.ranks.select("rank", "origin_ns"), on="rank")
            .sort("rank", -col("idle_us"))
        )
        own = own.filter(pl.int_range(pl.len()).over("rank") < _MOST_GAPS)
        layer = "CANN" if profile.format.startswith("ascend") else "runtime"
        reasons = pl.Series([_reason(gap, layer) for gap in own.iter_rows(named=True)], dtype=pl.String)
        columns: dict[str, pl.Expr | pl.Series] = {
            "rankId": col("rank"),
            "startTime(us)": time_of_day("start_us"),
            "endTime(us)": time_of_day("end_us"),
            "duration(us)": col("idle_us"),
            "pytorchIdleTime(us)": pl.when(col("running").is_null()).then("pytorch_us"),
            "cannIdleTime(us)": pl.when(col("running").is_null()).then("runtime_us"),
            "reason": reasons,
        }
        return glaunch.RecipeResult(tables={"FreeAnalysis": own.select(**columns)})


def _tasks_inside(longest: pl.DataFrame, tasks: pl.DataFrame) -> pl.DataFrame:
    bounds = longest.select("gap", "rank", begin="start_us", end="end_us").sort("begin")
    own = tasks.select("rank", "start_us", "end_us", type=pl.coalesce("task_type", "name")).sort("start_us")
    own = own.join_asof(bounds, left_on="start_us", right_on="begin", by="rank", check_sortedness=False)
    own = own.filter(col("start_us") > col("begin"), col("end_us") < col("end"))
    counts = own.group_by("gap", "type", maintain_order=True).len()
    running = counts.group_by("gap").agg(running=pl.format("{} {} tasks", "len", "type").str.join(", "))
    before = col("start_us") - col("end_us").shift(1).fill_null(col("begin").first())
    left = (
        merged(own, ["gap", "begin", "end"])
        .group_by("gap")
        .agg(left_us=pl.max_horizontal(before.max(), col("end").first() - col("end_us").last()))
    )
    return running.join(left, on="gap")


def _with_neighbours(longest: pl.DataFrame, tasks: pl.DataFrame) -> pl.DataFrame:
    """How the launches of the last task before each gap and the first after it differ."""
    times = ("operator_end_us", "launch_start_us", "launch_end_us")
    before = nearest(longest, "start_us", tasks.select("rank", "end_us", *times), "end_us")
    after = nearest(longest, "end_us", tasks.select("rank", "start_us", *times), "start_us", after=True)
    pytorch, starts, runtime = (after[name] - before[name] for name in times)
    return longest.with_columns(
        pytorch_us=pytorch,
        runtime_us=runtime,
        growth_us=starts - pytorch,
        pause_us=after["launch_start_us"] - before["launch_end_us"],
        launch_us=after["launch_end_us"] - after["launch_start_us"],
    )


def _reason(gap: dict[str, Any], layer: str) -> str:
    """In msprof-analyze's words, which scripts match."""
    if gap["running"]:
        return f"Device task running: {gap['running']}, max remaining free {gap['left_us']:.3f} us"
    if gap["growth_us"] is None:
        return "Skip free analysis due to no pytorch dispatch time."
    if gap["growth_us"] < _GROWTH_US:
        return f"Idle Pytorch layer: no task dispatched in {gap['pytorch_us']:.3f} us"
    if gap["pause_us"] > gap["launch_us"]:
        return f"Abnormal {layer} layer: long time between two node@launch {gap['pause_us']:.3f} us"
    return f"Abnormal {layer} layer: long node@launch {gap['launch_us']:.3f} us"
