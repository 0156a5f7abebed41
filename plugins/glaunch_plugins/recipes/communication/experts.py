"""Whether the ranks of a mixture of experts get equal numbers of tokens."""

import polars as pl
from polars import col

import glaunch
from glaunch_plugins.recipes.common import EVENTS, Tables, parallelism

_GROUPED_MATMUL = r"(?i)grouped_?(matmul|mm|gemm)"
_MOST_GROUPS = 20


class ExpertBalance(glaunch.Recipe):
    """The tokens that each rank's experts get, and the groups in which they differ most."""

    name = "ep_load_balance"
    reads = EVENTS
    input = "grouped matmuls with shapes, or all-to-all calls with split sizes"

    def reduce(self, profile: glaunch.Profile) -> Tables:
        kernels = profile.device_events.filter(col("op_type").str.contains(_GROUPED_MATMUL))
        if kernels.is_empty():
            host = profile.host_events.filter(col("kind") == "operator")
            kernels = host.filter(col("name").str.contains(_GROUPED_MATMUL))
        first_dimension = col("shapes").str.extract(r"(\d+)").cast(pl.Int64, strict=False)
        return {"tokens": kernels.select("rank", tokens=first_dimension).drop_nulls().group_by("rank").sum()}

    def run(self, profile: glaunch.Profile, tables: Tables) -> glaunch.RecipeResult:
        groups = profile.groups.filter(parallelism(col("description")) == "ep")
        exchanges = profile.ops.filter(col("kind") == "all_to_all")
        if groups.is_empty():
            groups = profile.groups.join(exchanges, on="group", how="semi")
        tokens = tables.get("tokens", pl.DataFrame())
        if tokens.is_empty():
            # Tokens go to their experts in one call and come back in the next, in the same number as they left.
            own = exchanges.join(groups, on="group", how="semi").drop_nulls("rows_received").sort("start_us")
            is_dispatch = pl.int_range(pl.len()).over("rank", "step") % 2 == 0
            tokens = own.filter(is_dispatch).select("rank", tokens="rows_received")
        members = groups.select(
            rank="members", epRanks=pl.format("({})", col("members").cast(pl.List(pl.String)).list.join(","))
        )
        sums = tokens.group_by("rank").agg(inputShapesSummary=col("tokens").sum())
        summary = members.explode("rank").unique().join(sums, on="rank").sort("rank", "epRanks")
        counts = col("inputShapesSummary")
        spread = summary.group_by("epRanks").agg(tokensDiff=counts.max() - counts.min())
        widest = spread.sort(-col("tokensDiff"), "epRanks").head(_MOST_GROUPS)
        return glaunch.RecipeResult(tables={"EPTokensSummary": summary, "TopEPTokensInfo": widest})
