"""Recipes that say where a distributed job's time goes, and which rank or link is at fault."""

import glaunch
from glaunch_plugins.communication import (
    breakdown,
    cluster,
    hang,
    matrix,
    slow_link,
    slow_rank,
    steps,
    times,
    waits,
)


@glaunch.hookimpl
def glaunch_analysis_recipe() -> list[glaunch.Recipe]:
    # Findings are shown in this order.
    return [
        hang.Hang(),
        slow_rank.SlowRank(),
        slow_link.SlowLink(),
        cluster.MissingRank(),
        breakdown.Breakdown(),
        waits.Waits(),
        times.CommunicationTime(),
        matrix.CommunicationMatrix(),
        steps.StepTime(),
        cluster.CommunicationGroups(),
        cluster.HostInfo(),
        cluster.BaseInfo(),
    ]
