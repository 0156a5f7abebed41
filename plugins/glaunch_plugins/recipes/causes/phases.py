"""Each step of each rank, divided into parts that add up to it."""

import polars as pl
from polars import col, lit

import glaunch
from glaunch_plugins.recipes.common import EVENTS, IS_KERNEL, Tables, is_on_cpu
from glaunch_plugins.recipes.intervals import merged, with_ends, with_overlap

STEP = ("rank", "step")
IS_INPUT = col("name").str.contains(
    r"^enumerate\(Data(Loader|Pipe)\)|^(?i:data_?loader)$|train_dataloader_next"
)
IS_GC = col("name").str.starts_with("Python GC")
IS_COLLECTIVE = col("name").str.contains(r"^(gloo:|nccl:|c10d::|_c10d_functional::|record_param_comms|Hccl)")
_LEAST_PART = 0.001


class Phases(glaunch.Recipe):
    """Each step's compute, exposed communication, wait for input, garbage collection and other time."""

    name = "phases"
    needs = ("step_time",)
    reads = EVENTS

    def reduce(self, profile: glaunch.Profile) -> Tables:
        return {"on_host": _on_host(profile), "work": _work(profile)}

    def run(self, profile: glaunch.Profile, tables: Tables) -> glaunch.RecipeResult:
        steps = tables["step_time"].filter(col("type") == "rank")
        if "on_host" in tables:
            sums = tables["on_host"].group_by(STEP).sum()
            steps = steps.join(sums, on=STEP, how="left", nulls_equal=True)
        else:
            steps = steps.with_columns(
                **dict.fromkeys(("input_us", "gc_us", "loading_us"), lit(None, pl.Float64))
            )
        exposed = col("exposed_communication_us").fill_null(0)
        busy = col("compute_us") + exposed
        steps = steps.drop_nulls("compute_us").with_columns(
            step_us=pl.max_horizontal(pl.coalesce("duration_us", busy + col("free_us")), busy),
            exposed_communication_us=exposed,
        )
        if is_on_cpu(profile):
            steps = steps.with_columns(col("compute_us") - col("loading_us").fill_null(0))
        # The host's waits cost only as much as the device was idle.
        idle = (col("step_us") - busy).clip(0)
        steps = steps.with_columns(col("gc_us").clip(upper_bound=idle))
        steps = steps.with_columns(col("input_us").clip(upper_bound=idle - col("gc_us")))
        phases = steps.select(
            *STEP,
            *("step_us", "compute_us", "exposed_communication_us", "input_us", "gc_us"),
            other_us=(idle - pl.sum_horizontal("input_us", "gc_us")).clip(0),
        )
        work = {f"_{name}": tables[name] for name in ("work", "on_host") if name in tables}
        return glaunch.RecipeResult(tables={"phases": phases.sort(STEP), **work})


def _on_host(profile: glaunch.Profile) -> pl.DataFrame:
    """`loading_us` is the CPU's compute within the other two."""
    host = profile.host_events
    ranges = with_ends(host.filter(col("kind") == "annotation"))
    waits = merged(ranges.filter(IS_INPUT | IS_GC), STEP)
    waits = with_overlap(waits, ranges.filter(IS_GC), "gc_us")
    waits = with_overlap(waits, profile.spans.filter(col("activity") == "compute"), "loading_us")
    sums = waits.group_by(STEP).agg(
        col("gc_us", "loading_us").sum(), input_us=(col("end_us") - col("start_us") - col("gc_us")).sum()
    )
    traced = host.select(STEP).unique()
    return traced.join(sums, on=STEP, how="left", nulls_equal=True).with_columns(
        pl.selectors.float().fill_null(0)
    )


def _work(profile: glaunch.Profile) -> pl.DataFrame:
    """The time under each name in each step, without what is too small to explain anything."""
    columns = (*STEP, "kind", "name", "shapes")
    host = profile.host_events.filter(col("kind") != "runtime", ~IS_COLLECTIVE)
    kernels = profile.device_events.filter(IS_KERNEL, col("kind") != "communication").with_columns(
        kind=lit("kernel")
    )
    events = pl.concat(
        [host.select(*columns, time_us="self_us"), kernels.select(*columns, time_us="duration_us")]
    )
    sums = events.group_by(*STEP, "kind", "name").agg(
        col("time_us").sum(), col("shapes").get(col("time_us").arg_max()), count=pl.len()
    )
    return sums.filter(col("time_us") >= _LEAST_PART * col("time_us").sum().over(*STEP, "kind"))
