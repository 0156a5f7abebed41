"""The rendezvous of a job with spares: an election, and then a static meeting of the seated nodes."""

import time
from collections.abc import Callable, Mapping, Sequence

from glaunch import messages
from glaunch.errors import GlaunchError
from glaunch.plan.environment import rendezvous_variables
from glaunch.plan.rendezvous import RendezvousInfo
from glaunch.process.event_loop import EventLoop
from glaunch.rendezvous.base import Decide, Decision, Report, Snapshots
from glaunch.rendezvous.delegating import Delegating
from glaunch.rendezvous.params import RendezvousParams
from glaunch.rendezvous.spares.election import Election, NoSpareError, Standing
from glaunch.rendezvous.spares.pairs import PairChecks
from glaunch.rendezvous.spares.seating import Fault, Seating
from glaunch.rendezvous.static_client import StaticClient
from glaunch.rendezvous.static_server import StaticServer
from glaunch.system.ports import HeldPort

_BETWEEN_GREETINGS = 5.0


class WithSpares(Delegating):
    def __init__(
        self,
        params: RendezvousParams,
        spares: int,
        loop: EventLoop,
        health: Callable[[int], str | None],
        awaits_lost_nodes: bool,
        python: str,
        environment: Mapping[str, str],
    ) -> None:
        """`python` and `environment` are the workers'."""
        super().__init__(params.rdzv)
        self._params, self._loop, self._awaits_lost_nodes = params, loop, awaits_lost_nodes
        self._master_port = HeldPort(None)
        self._election = Election(params, spares, self._master_port.number, loop, health)
        self._election.on_standing_by = lambda: self.on_standing_by(self._election.modules)
        self._pairs, self._environment = PairChecks(python), environment
        self._election.failed_pairs = self._pairs.failed
        self._is_unexplained = False
        self._seating = self._election.seating
        self._slow: tuple[int, str, float] | None = None
        self._met_at = 0.0
        self._ending: Decision | None = None
        self._cancel: Callable[[], object] = lambda: None

    @property
    def abort_reason(self) -> str | None:
        return self._group.abort_reason if self._group else None

    @abort_reason.setter
    def abort_reason(self, why: str | None) -> None:
        raise AttributeError("it is the group's")

    def meet(self) -> RendezvousInfo:
        self._leave_group()
        if self._is_unexplained:
            self._pairs.start(self._seating, self._params.position, self._environment)
        while True:
            self._election.standing = self._election.standing._replace(
                attempts=self.attempt, restarts=self.restarts
            )
            try:
                self._seating = seating = self._election.await_seat(self._awaits_lost_nodes)
            except NoSpareError as error:
                self._ending = Decision("failed", error.exit_code, str(error))
                raise
            self._pairs.stop()
            self.attempt, self.restarts, self.has_run = seating.attempt, seating.restarts, seating.attempt > 0
            self.story = seating.story
            try:
                return self._meet_in(seating)
            except GlaunchError as error:
                messages.trace(f"the seated nodes could not meet: {error}")
                self._leave_group()

    def share_modules(self, modules: Sequence[str]) -> None:
        self._election.modules = list(modules)

    def evict(self, rank: int, why: str, after: float) -> None:
        seating, seat = self._seating, rank // self._params.workers
        is_worth_it = self._election.has_spare and _slowness(seat) not in seating.of_the_program
        if self._group and not self.abort_reason and is_worth_it:
            self._slow = seat, why, after
            self._group.request_abort("a node is slow")

    def agree(self, report: Report, decide: Decide) -> Decision:
        def with_eviction(reports: Sequence[Report]) -> Decision:
            decision = decide(reports)
            if self._slow and decision.should_restart and not decision.cause:
                text = f"{self._slow[1]}\n  Restarting without its node (--evict-slow)."
                decision = decision._replace(text=text, slow_node=self._slow[0], slow_after=self._slow[2])
            # The nodes meet anew each time, since their health is checked each time.
            return decision._replace(absent=decision.absent or ()) if decision.should_restart else decision

        assert self._group is not None
        decision = self._group.agree(report, with_eviction)
        self.decides, self._slow = self._group.decides, None
        self._election.standing = Standing(fault=self._fault(decision))
        cause = decision.cause or {}
        self._is_unexplained = (
            bool(cause) and not decision.absent and (not cause["ranks"] or cause["kind"] == "connection")
        )
        self._ending = decision if self.decides and not decision.should_restart else None
        return decision

    def gather_snapshots(self, done: Callable[[Snapshots], None], may_wake: bool = False) -> None:
        """A node without a seat has no workers, whatever its last attempt left."""
        if self._group:
            self._group.gather_snapshots(done, may_wake)
        else:
            done([])

    def close(self, why: str | None = None) -> None:
        self._leave_group(why)
        self._pairs.stop()
        self._election.close(self._ending)
        self._master_port.release()

    def _meet_in(self, seating: Seating) -> RendezvousInfo:
        seat, first = seating.seats.index(self._params.position), seating.members[seating.seats[0]]
        rdzv = self._params.rdzv._replace(node_rank=seat, address=first.address, port=first.master_port)
        params = self._params._replace(
            rdzv=rdzv,
            position=seat,
            token=f"{self._params.token} {seating.epoch}",
            join_timeout=self._params.node_timeout,
            address_file=None,
        )
        self._group = (
            StaticClient(params, self._loop) if seat else StaticServer(params, self._loop, holds_port=False)
        )
        rdzv = self._meet_group(self._group)
        self._met_at = time.monotonic()
        self._environment = {**rendezvous_variables(rdzv, self._environment), **self._environment}
        if not seat:
            self._greet()
        return rdzv

    def _greet(self) -> None:
        self._election.greet_first_node()
        self._cancel = self._loop.after(_BETWEEN_GREETINGS, self._greet)

    def _leave_group(self, why: str | None = None) -> None:
        self._cancel()
        if self._group:
            self._group.close(why)
        self._group = self.listener = None

    def _fault(self, decision: Decision) -> Fault | None:
        if decision.slow_node is not None:
            return Fault(decision.slow_node, "slow", _slowness(decision.slow_node), decision.slow_after)
        cause = decision.cause or {}
        seats = {rank // self._params.workers for rank in cause.get("ranks", ())}
        if len(seats) != 1 or decision.absent or cause["kind"] == "connection":
            return None
        error = (cause["exception"] or {}).get("type")
        looks = (cause["kind"], error, cause["signal"], cause["exit_code"], cause["function"], cause["line"])
        return Fault(seats.pop(), cause["kind"], " ".join(map(str, looks)), time.monotonic() - self._met_at)


def _slowness(seat: int) -> str:
    return f"slow in seat {seat}"
