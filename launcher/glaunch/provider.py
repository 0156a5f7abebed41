"""Providers: the places where a job can run."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from collections.abc import Collection, Iterator, Mapping

    from glaunch.config.job import Job
    from glaunch.plan.model import Plan
    from glaunch.runs.log_reader import LogChunk
    from glaunch.runs.outcome import Outcome
    from glaunch.runs.run import Run


@dataclass(frozen=True, kw_only=True)
class Request:
    """What a provider is about to do. A dry run prints it, and a real run hands it to `submit`."""

    plan: Plan | None = None
    """The workers that will run on this machine, if any."""
    details: Mapping[str, Any] | None = None
    """JSON data on whatever else it will do. Secret-looking values are masked when it is shown or stored."""


class Launch(Protocol):
    """One launch, as its provider sees it."""

    @property
    def job(self) -> Job: ...

    @property
    def run_id(self) -> str: ...

    def plan_here(self) -> Plan:
        """Check the job and plan its workers for this machine. Nothing is started or written."""

    def run_here(self, plan: Plan) -> Outcome:
        """Run the workers on this machine until the job ends. Only `submit` may call it."""

    def remember(self, **facts: Any) -> None:
        """Store JSON data in the run record, where later commands find it as `Run.facts`."""


class Provider(ABC):
    """A place to run, chosen by `--on NAME`.

    `status`, `logs` and `stop` are called by later commands, in another process. As given here, they suit
    a provider whose `submit` stays in the foreground and runs the workers through `Launch.run_here`.
    """

    name: str

    @abstractmethod
    def prepare(self, launch: Launch) -> Request:
        """Say what `submit` will do, and change nothing: a dry run calls only this."""

    @abstractmethod
    def submit(self, launch: Launch, request: Request) -> Outcome:
        """Carry out `request` and wait for its end.

        Ctrl-C, SIGTERM and SIGHUP raise `KeyboardInterrupt` here, so release what you hold in `finally`.
        """

    def status(self, run: Run) -> str:
        """The state of a run whose record has no outcome, as one of the words in `Run.status`."""
        return run.status

    def logs(self, run: Run, *, ranks: Collection[int] | None, follow: bool) -> Iterator[LogChunk]:
        """The output of `ranks`, or of all. With `follow`, go on until the run ends."""
        from glaunch.runs.log_reader import read_logs

        return read_logs(run, ranks, follow)

    def stop(self, run: Run) -> None:
        """End the run and wait, with a deadline, until it has ended. Safe to repeat."""
        from glaunch.runs.stopping import stop_launcher

        stop_launcher(run)
