"""From every node's report on an attempt to what the job does next."""

from collections.abc import Sequence
from typing import NamedTuple

from glaunch.config.job import Job
from glaunch.rendezvous.peers import Report, Verdict


class RestartPolicy(NamedTuple):
    job: Job
    awaits_lost_nodes: bool

    def judge(self, reports: Sequence[Report], restarts: int) -> Verdict:
        def having(*statuses: str) -> list[Report]:
            return [report for report in reports if report.status in statuses]

        if len(having("succeeded")) == len(reports):
            return Verdict("succeeded", 0)
        may_go_on = not any(report.is_final for report in reports)
        fewest, most = self.job.nnodes
        is_elastic = fewest < most and self.job.rdzv_backend != "static"
        # A lost node makes the others' workers fail too, so it comes first whichever was seen first.
        absent = having("lost", "stopped") if is_elastic else having("lost")
        if ended := [report for report in having("timed-out", "stopped") if report not in absent]:
            first = having("failed", "timed-out", "stopped")[0]
            could_restart = restarts < self.job.max_restarts
            return _final(ended[0] if could_restart or first.status != "failed" else first)
        if absent:
            return self._without(absent, reports, restarts, may_go_on, is_elastic)
        cause = (having("failed") or having("grown") or reports)[0]
        if cause.status == "grown":
            return _again(cause, "Restarting at the new size.", restarts)._replace(absent=())
        if may_go_on and restarts < self.job.max_restarts:
            verdict = _again(cause, f"Restarting all workers ({self._count(restarts)}).", restarts + 1)
            return verdict._replace(absent=()) if having("grown") else verdict
        return _final(cause)

    def _without(
        self,
        absent: list[Report],
        reports: Sequence[Report],
        restarts: int,
        may_go_on: bool,
        is_elastic: bool,
    ) -> Verdict:
        nodes, cause = [report.node for report in absent], absent[0]
        left = max(report.nodes for report in reports) - len(absent)
        if may_go_on and is_elastic and left >= self.job.nnodes[0]:
            verdict = _again(cause, "Restarting with the nodes that are left.", restarts)
        elif may_go_on and left and self.awaits_lost_nodes and restarts < self.job.max_restarts:
            verdict = _again(cause, f"Restarting once it is back ({self._count(restarts)}).", restarts + 1)
        else:
            verdict = _final(cause)
        return verdict._replace(absent=nodes)

    def _count(self, restarts: int) -> str:
        return f"{restarts + 1} of {self.job.max_restarts}"


def _final(cause: Report) -> Verdict:
    status = "failed" if cause.status == "lost" else cause.status
    return Verdict(
        status, cause.exit_code, "\n  ".join(filter(None, (cause.text, cause.hint))), cause.failure
    )


def _again(cause: Report, what: str, restarts: int) -> Verdict:
    return _final(cause)._replace(text=f"{cause.text}\n  {what}", goes_on=True, restarts=restarts)
