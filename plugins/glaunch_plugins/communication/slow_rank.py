"""The rank that the others keep waiting for."""

import polars as pl
from polars import col

import glaunch
from glaunch_plugins.communication.common import Tables, duration, statistics, step_lengths

# Below this, lateness is noise: gloo's ranks can leave one collective 10 ms apart, a device's within microseconds.
_NOISE_US = pl.when(col("on_cpu")).then(10_000).otherwise(200)
_LEAST_PART_OF_A_STEP = pl.when(col("on_cpu")).then(0.10).otherwise(0.05)
_REPEATED = 0.75
_FEWEST_STEPS, _FEWEST_OPS = 3, 10


class SlowRank(glaunch.Recipe):
    """Ranks that arrive late at collectives, by much and again and again."""

    name = "slow_rank"
    needs = ("waits",)

    def run(self, profile: glaunch.Profile, tables: Tables) -> glaunch.RecipeResult:
        matched = tables["_matched"].with_columns(is_late=col("late_us") > _NOISE_US)
        late = matched.filter("is_late")
        spread = (
            matched.join(late, on="collective", how="semi")
            .group_by("collective")
            .agg(statistics("duration_us"))
        )
        votes = late.group_by("rank").agg(late_ops=pl.len(), late_us=col("late_us").sum())
        arrivals = late.select("collective", "rank", "step", "group", "name", "start_us", "late_us").join(
            spread, on="collective"
        )
        return glaunch.RecipeResult(
            tables={
                "slow_rank": votes.sort("late_us", descending=True),
                "late_arrivals": arrivals.drop("collective").sort("step", "start_us"),
            },
            findings=_findings(_suspects(matched, profile), profile),
        )


def _suspects(matched: pl.DataFrame, profile: glaunch.Profile) -> pl.DataFrame:
    """For each rank, group and kind of collective: in how many steps and calls it was late, and by how much."""
    lengths = pl.DataFrame(
        list(step_lengths(profile).items()), {"step": pl.Int64, "step_us": pl.Float64}, orient="row"
    )
    # Time beyond the usual transfer: waiting for another rank, or a slow link.
    held = col("duration_us") - col("transfer_us").quantile(0.5, "lower").over("kind", "bytes", "size")
    matched = matched.with_columns(held_us=held)
    held_up = col("held_us").filter(col("held_us") > _NOISE_US).sum()
    by_step = matched.group_by("rank", "step", "group", "kind").agg(
        col("on_cpu").first(),
        ops=pl.len(),
        late_ops=col("is_late").sum(),
        late_us=col("late_us").filter("is_late").sum(),
        held_us=held_up,
    )
    received = (
        profile.ops.filter(col("is_p2p"), col("kind") != "send")
        .group_by("rank", "step")
        .agg(received_us=col("duration_us").sum())
    )
    # A rank that was itself held up, in another group or by a pipeline, only passes the delay on.
    elsewhere = col("held_us").sum().over("rank", "step") - col("held_us").sum().over("rank", "step", "group")
    own = col("late_us") - elsewhere - col("received_us").fill_null(0)
    is_late = (own > col("late_us") / 2) & (col("late_us") >= _LEAST_PART_OF_A_STEP * col("step_us"))
    return (
        by_step.join(lengths, on="step", how="left", nulls_equal=True)
        .join(received, on=["rank", "step"], how="left", nulls_equal=True)
        .with_columns(is_late=is_late.fill_null(False))
        .group_by("rank", "group", "kind")
        .agg(
            col("ops", "late_ops").sum(),
            steps=pl.len(),
            late_steps=col("is_late").sum(),
            step_late_us=col("late_us").filter("is_late").median(),
            op_late_us=col("late_us").sum() / col("late_ops").sum(),
            share=col("late_us").sum() / col("step_us").sum(),
        )
    )


def _findings(suspects: pl.DataFrame, profile: glaunch.Profile) -> list[glaunch.Finding]:
    by_steps = col("steps") >= _FEWEST_STEPS
    by_ops = (col("ops") >= _FEWEST_OPS) & (col("late_ops") >= _REPEATED * col("ops"))
    guilty = suspects.filter(col("late_steps") >= _REPEATED * col("steps"), by_steps | by_ops)
    hosts = dict(profile.ranks.select("rank", "host").iter_rows())
    worst = (
        guilty.sort("share", descending=True)
        .with_columns(share=col("share").sum().over("rank"))
        .unique("rank", keep="first", maintain_order=True)
    )
    findings = []
    for row in worst.iter_rows(named=True):
        if row["steps"] >= _FEWEST_STEPS:
            late, often = row["step_late_us"], f"{row['late_steps']} of {row['steps']} steps"
        else:
            late, often = row["op_late_us"], f"{row['late_ops']} of {row['ops']} calls"
        where = f" (on {hosts[row['rank']]})" if len(set(hosts.values())) > 1 and hosts[row["rank"]] else ""
        message = (
            f"rank {row['rank']}{where} arrives {duration(late)} late at {row['kind']} in {often}; "
            f"up to {min(row['share'], 1):.0%} of step time is at stake"
        )
        findings.append(glaunch.Finding(kind="slow_rank", ranks=[row["rank"]], message=message))
    return findings
