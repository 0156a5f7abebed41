"""Step time for each rank and each pipeline stage."""

from collections.abc import Iterable

import polars as pl
from polars import col, lit

import glaunch
from glaunch_plugins.recipes.common import Tables
from glaunch_plugins.recipes.communication.breakdown import activity_times


class StepTime(glaunch.Recipe):
    """Compute, communication and free time in each step, by rank and by pipeline stage."""

    name = "step_time"
    needs = ("communication_groups",)
    reads = ()

    def run(self, profile: glaunch.Profile, tables: Tables) -> glaunch.RecipeResult:
        in_steps = col("step").is_not_null() | col("step").is_null().all().over("rank")
        activity = activity_times(profile.spans.filter(in_steps), ["rank", "step"])
        steps = (_from_spans(profile, activity) if activity.height else profile.steps).drop(
            "start_us", "window"
        )
        ranks = steps.with_columns(
            type=lit("rank"), stage_ranks=lit(None, pl.List(pl.Int64)), **_indices(profile)
        )
        times = [name for name in steps.columns if name.endswith("_us")]
        stages = [
            steps.filter(col("rank").is_in(stage)).group_by("step").agg(col(times).max())
            .with_columns(type=lit("stage"), stage_ranks=lit(stage, pl.List(pl.Int64)))
            for stage in _stages(tables["groups"])
        ]  # fmt: skip
        table = pl.concat([ranks, *stages], how="diagonal").sort("step", "type", "rank", maintain_order=True)
        first = ("step", "type", "rank", "stage_ranks")
        made = {"step_time": table.select(*first, pl.exclude(first)), "_activity": activity}
        return glaunch.RecipeResult(tables=made)


def _from_spans(profile: glaunch.Profile, activity: pl.DataFrame) -> pl.DataFrame:
    keys = ["rank", "step"]
    received = (
        profile.ops.filter(col("is_p2p"), col("kind") != "send")
        .group_by(keys)
        .agg(received_us=col("duration_us").sum())
    )
    times = activity.join(profile.steps.select(*keys, "duration_us"), on=keys, how="left")
    times = times.join(received, on=keys, how="left", nulls_equal=True)
    exposed = col("communication_us") - col("overlapped_us")
    bubble = col("received_us").clip(upper_bound=exposed)
    whole = pl.max_horizontal("duration_us", "span_us")
    known = times.select(
        *("rank", "step", "duration_us", "compute_us", "overlapped_us", "communication_us"),
        exposed_communication_us=exposed,
        free_us=whole - col("either_us"),
        stage_us=whole - bubble.fill_null(0),
        bubble_us=bubble,
        exposed_without_receive_us=exposed - bubble,
    )
    return pl.concat([profile.steps.clear(), known], how="diagonal")


def _indices(profile: glaunch.Profile) -> dict[str, pl.Expr]:
    """In Megatron's order: tp is the fastest axis, then cp and dp, and pp is the slowest."""
    recorded = profile.metadata.get("distributed_args", {})
    names = (
        "tensor_model_parallel_size",
        "context_parallel_size",
        "data_parallel_size",
        "pipeline_model_parallel_size",
    )
    tp, cp, dp, pp = sizes = [recorded.get(name, 1 if name.startswith("context") else None) for name in names]
    if not all(type(size) is int and size > 0 for size in sizes):
        return {f"{axis}_index": lit(None, pl.Int64) for axis in ("dp", "pp", "tp")}
    rank = col("rank")
    return {
        "dp_index": rank // (tp * cp) % dp,
        "pp_index": rank // (tp * cp * dp) % pp,
        "tp_index": rank % tp,
    }


def _stages(groups: pl.DataFrame) -> list[list[int]]:
    """A stage is the ranks that collectives join, leaving out those that reach along a pipeline."""
    between_stages = groups.filter(col("type") == "p2p", col("description").str.starts_with("pp"))
    if not (pipelines := _merged(between_stages["members"].to_list())):
        return []
    collectives = groups.filter(col("type") == "collective")["members"].to_list()
    within = [
        ranks for ranks in collectives if all(len(pipeline.intersection(ranks)) < 2 for pipeline in pipelines)
    ]
    return sorted(sorted(stage) for stage in _merged(within))


def _merged(groups: Iterable[Iterable[int]]) -> list[set[int]]:
    merged: list[set[int]] = []
    for ranks in map(set, groups):
        touching = [other for other in merged if not other.isdisjoint(ranks)]
        merged = [*(other for other in merged if other.isdisjoint(ranks)), ranks.union(*touching)]
    return merged
