"""Recipes that describe the job: its groups, hosts and settings, and the ranks that are missing."""

import json

import polars as pl
from polars import col, lit

import glaunch
from glaunch_plugins.recipes.common import PartOf, Tables, named


class CommunicationGroups(glaunch.Recipe):
    """The groups that communicate, and their ranks."""

    name = "communication_groups"
    reads = ()

    def run(self, profile: glaunch.Profile, tables: Tables) -> glaunch.RecipeResult:
        kind = pl.when(col("is_p2p")).then(lit("p2p")).otherwise(lit("collective"))
        used = profile.ops.select("group", type=kind).unique()
        others = pl.concat([profile.links.select("group"), profile.issued.select("group")]).unique()
        used = pl.concat(
            [used, others.join(used, on="group", how="anti").with_columns(type=lit("collective"))]
        )
        groups = used.join(profile.groups, on="group").select(
            "type", "group", "members", "group_id", "description"
        )
        return glaunch.RecipeResult(tables={"groups": groups.sort("type", "group")})


class CommunicationGroupMap(PartOf):
    """msprof-analyze's mode for communication_groups."""

    name = "communication_group_map"
    needs = ("communication_groups",)


class HostInfo(glaunch.Recipe):
    """Each rank's host, device and files."""

    name = "host_info"
    reads = ()

    def run(self, profile: glaunch.Profile, tables: Tables) -> glaunch.RecipeResult:
        return glaunch.RecipeResult(tables={"hosts": profile.ranks.drop("origin_ns")})


class BaseInfo(glaunch.Recipe):
    """The parallel sizes that the job recorded."""

    name = "base_info"
    reads = ()

    def run(self, profile: glaunch.Profile, tables: Tables) -> glaunch.RecipeResult:
        rows = [(key, json.dumps(value)) for key, value in profile.metadata.items()]
        return glaunch.RecipeResult(
            tables={"base_info": pl.DataFrame(rows, {"key": pl.String, "value": pl.String}, orient="row")}
        )


class MissingRank(glaunch.Recipe):
    """The ranks of the job that have no usable profile."""

    name = "missing_rank"
    reads = ()

    def run(self, profile: glaunch.Profile, tables: Tables) -> glaunch.RecipeResult:
        expected = {*range(profile.world_size or 0), *profile.groups["members"].explode().drop_nulls()}
        if profile.chosen_ranks is not None:
            expected &= set(profile.chosen_ranks)
        # A Flight Recorder dump does not stand in for a lost trace.
        traced = {*profile.ops["rank"].unique(), *profile.steps["rank"], *profile.spans["rank"].unique()}
        if not (missing := sorted(expected - (traced or set(profile.ranks["rank"])))):
            return glaunch.RecipeResult()
        message = f"There is no usable profile of {named(missing)}, so a delay there cannot be seen."
        declared = profile.groups.filter("is_declared")["members"].explode()
        if not {*range(profile.world_size or 0), *declared}.issuperset(missing):
            message = f"The links suggest that the job also has {named(missing)}, with no usable profile."
        return glaunch.RecipeResult(
            findings=[glaunch.Finding(kind="missing_rank", ranks=missing, message=message)]
        )
