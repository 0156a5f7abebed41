"""msprof-analyze's division of each step, and its comparison with a baseline."""

import polars as pl
from polars import col, lit

import glaunch
from glaunch_plugins.recipes.causes.phases import STEP
from glaunch_plugins.recipes.common import EVENTS, Tables
from glaunch_plugins.recipes.intervals import merged, with_ends, with_overlap

_TABLE = "ClusterTimeSummary"


class TimeSummary(glaunch.Recipe):
    """Each step of each rank, with waiting, transfer and copies apart."""

    name = "cluster_time_summary"
    needs = ("step_time", "waits")
    reads = EVENTS
    input = "step times"

    def reduce(self, profile: glaunch.Profile) -> Tables:
        events = with_ends(profile.device_events)
        copies = events.filter(col("kind") == "copy")
        busy = events.filter(col("kind").is_in(["compute", "communication"]))
        uncovered = with_overlap(merged(copies, STEP), busy, "hidden_us").select(
            *STEP, uncovered_us=col("end_us") - col("start_us") - col("hidden_us")
        )
        both = pl.concat([copies.select(*STEP, copy_us="duration_us"), uncovered], how="diagonal")
        return {"copies": both.group_by(STEP).sum()}

    def run(self, profile: glaunch.Profile, tables: Tables) -> glaunch.RecipeResult:
        ops = profile.ops.select(*STEP, "group", "name", "duration_us").with_row_index("op")
        ops = ops.join(tables["_matched"].select("op", "transfer_us"), on="op", how="left")
        transfer = pl.coalesce("transfer_us", "duration_us")
        if profile.format.startswith("ascend"):
            # There a name belongs to one call, so even a broadcast can be paired.
            transfer = col("duration_us").min().over("step", "group", "name")
        times = (
            ops.select(*STEP, transfer_us=transfer, waited_us=col("duration_us") - transfer)
            .group_by(STEP)
            .sum()
        )
        copies = tables.get("copies", times.select(*STEP, copy_us=lit(0.0), uncovered_us=lit(0.0)).clear())
        steps = tables["step_time"].filter(col("type") == "rank")
        for other in (times, copies.group_by(STEP).sum()):
            steps = steps.join(other, on=STEP, how="left", nulls_equal=True)
        parts = pl.sum_horizontal("compute_us", "exposed_communication_us", "free_us")
        summary = steps.select(
            "rank",
            col("step").fill_null(-1),
            stepTime=pl.coalesce("duration_us", parts),
            computation="compute_us",
            communicationNotOverlapComputation="exposed_communication_us",
            communicationOverlapComputation="overlapped_us",
            communication="communication_us",
            free=col("free_us") - col("uncovered_us").fill_null(0),
            communicationWaitStageTime="waited_us",
            communicationTransmitStageTime="transfer_us",
            memory="copy_us",
            memoryNotOverlapComputationCommunication="uncovered_us",
        )
        return glaunch.RecipeResult(tables={_TABLE: summary.fill_null(0).sort(STEP)})


class TimeCompareSummary(glaunch.Recipe):
    """The time summary beside that of a baseline."""

    name = "cluster_time_compare_summary"
    needs = ("cluster_time_summary",)
    reads = ()
    input = "a baseline with the same ranks and steps: give --bp, or use glaunch compare"

    def run(self, profile: glaunch.Profile, tables: Tables) -> glaunch.RecipeResult:
        if not (profile.baseline and _TABLE in profile.baseline):
            return glaunch.RecipeResult()
        both = tables[_TABLE].join(profile.baseline[_TABLE], on=STEP, suffix="Base").sort(STEP)
        columns = [
            column
            for name in tables[_TABLE].columns[len(STEP) :]
            for column in (
                col(name),
                col(f"{name}Base"),
                (col(name) - col(f"{name}Base")).alias(f"{name}Diff"),
            )
        ]
        return glaunch.RecipeResult(tables={"ClusterTimeCompareSummary": both.select(*STEP, *columns)})
