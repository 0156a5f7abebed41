"""One launch from start to end: choose the provider, let it prepare and submit, and keep the record."""

import os
import signal
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from glaunch import messages
from glaunch.config.job import WITHOUT_EFFECT
from glaunch.config.resolve import Resolved
from glaunch.errors import LAUNCHER_FAILED, SIGNAL_BASE, GlaunchError, UsageError, reason
from glaunch.masking import scrubbed, secret_values
from glaunch.plan.build import plan_node
from glaunch.plan.model import Plan, for_attempt, plan_document
from glaunch.plan.ports import HeldPort
from glaunch.provider import Provider, Request
from glaunch.registry.registry import Registry, blamed_on, wrong_result
from glaunch.runs.outcome import Outcome
from glaunch.runs.profiles import report_profile
from glaunch.runs.record import Record
from glaunch.runs.retention import remove_old_records
from glaunch.runs.storage import new_run_id, record_folder
from glaunch.supervise.supervisor import supervise

if TYPE_CHECKING:
    from glaunch.host.model import Host


class _Terminated(KeyboardInterrupt):
    def __init__(self, number: int) -> None:
        self.number = number


class PreparedLaunch:
    """A launch whose provider has prepared its request. It is also the `Launch` that the provider sees."""

    def __init__(self, resolved: Resolved) -> None:
        self.job = resolved.job
        self.run_id = new_run_id()
        self._record: Record | None = None
        if not self.job.script:
            raise UsageError("no script to run. Try: glaunch train.py, or glaunch --help")
        if self.job.verbose:
            messages.enable_tracing()
        for key, given in resolved.winners.settings.items():
            if key in WITHOUT_EFFECT:
                messages.note(f"{given.name} has no effect. {WITHOUT_EFFECT[key].help}")
        self._registry = Registry(self.job.plugin, resolved.winners.plugins)
        self._registry.load_general()
        self._provider: Provider
        self._provider, self._owner = self._registry.named("provider", self.job.on, Provider)
        with blamed_on(self._owner, "prepare"):
            self._request = self._provider.prepare(self)
        if not isinstance(self._request, Request):
            raise wrong_result(self._owner, "prepare", self._request, "a glaunch.Request")

    @property
    def host(self) -> "Host | None":
        return self._request.plan.host if self._request.plan else None

    def plan_here(self) -> Plan:
        with _not_the_providers_fault():
            return plan_node(self.job, self.run_id, self._registry)

    def run_here(self, plan: Plan) -> Outcome:
        with _not_the_providers_fault():
            outcome = supervise(self.job, plan, self._open_record(), self._tidy_up)
            if self.job.profile and outcome.status != "stopped":
                report_profile(self.job, self.run_id)
            return outcome

    def remember(self, **facts: Any) -> None:
        self._open_record().remember(facts)

    def dry_run(self) -> dict[str, Any]:
        """The request, with the plan as the first attempt would have it."""
        if plan := self._request.plan:
            port = plan.master_port or 0
            if plan.workers[0].rank == 0 and not (self.job.machine and port):
                port = (held := HeldPort(plan.master_port)).number
                held.release()
            folder = None if self.job.log_dir == os.devnull else plan.log_folder or record_folder(self.run_id)
            plan = for_attempt(plan, 0, port, folder)
        document: dict[str, Any] = scrubbed(self._document(plan), self._secrets())
        return document

    def run(self, command: Sequence[str]) -> Outcome:
        """Submit the request. `command` is how the user asked for it, for the record."""
        if self.job.machine:
            raise UsageError("--machine plans for another machine, so it needs --dry-run.")
        with _interrupted_by_signals():
            settings = self._registry.settings_in_use()
            record = self._record = Record(self.run_id, self.job, command, settings, self._secrets())
            try:
                outcome = self._submit()
            except KeyboardInterrupt as interrupt:
                number = interrupt.number if isinstance(interrupt, _Terminated) else signal.SIGINT
                outcome = self._ended_early("stopped", SIGNAL_BASE + number)
            except Exception as error:
                code = error.exit_code if isinstance(error, GlaunchError) else LAUNCHER_FAILED
                record.finish(self._ended_early("failed", code), reason(error))
                raise
            record.finish(outcome)
            return outcome

    def _submit(self) -> Outcome:
        if self._request.plan is None:
            self._tidy_up(None)
        with blamed_on(self._owner, "submit"):
            outcome = self._provider.submit(self, self._request)
        if not isinstance(outcome, Outcome):
            raise wrong_result(self._owner, "submit", outcome, "a glaunch.Outcome")
        return outcome

    def _tidy_up(self, plan: Plan | None) -> None:
        """The book-keeping that need not delay the workers."""
        record = self._open_record()
        record.save_plan(self._document(plan))
        if record.folder:
            remove_old_records(self.job.keep_runs, self.job.keep_size)

    def _document(self, plan: Plan | None) -> dict[str, Any]:
        return plan_document(plan, self.job.on, self._request.details)

    def _secrets(self) -> set[str]:
        variables = {**os.environ, **self.job.env}
        for worker in self._request.plan.workers[:1] if self._request.plan else ():
            variables.update(worker.env)
        tables = self._registry.settings_in_use().values()
        settings = [
            f"{key}={value}" for table in tables for key, value in table.items() if isinstance(value, str)
        ]
        return secret_values(variables, [*self.job.args, *settings])

    def _ended_early(self, status: str, code: int) -> Outcome:
        return Outcome(
            run_id=self.run_id, status=status, exit_code=code, attempts=self._open_record().attempts
        )

    def _open_record(self) -> Record:
        if self._record is None:
            raise GlaunchError(
                f"the plugin {self._owner} acts in prepare, which must change nothing. Use submit."
            )
        return self._record


@contextmanager
def _not_the_providers_fault() -> Iterator[None]:
    try:
        yield
    except GlaunchError:
        raise
    except Exception as error:
        raise GlaunchError(f"unexpected failure: {reason(error)}. Add --verbose to see where.") from error


@contextmanager
def _interrupted_by_signals() -> Iterator[None]:
    """Let SIGTERM and SIGHUP unwind a provider as Ctrl-C does, so that it can release what it holds."""

    def interrupt(number: int, frame: object) -> None:
        raise _Terminated(number)

    handlers = {signal.SIGTERM: interrupt, signal.SIGHUP: interrupt}
    # A scheduler's warning that comes before the workers run, or after, must not kill glaunch.
    handlers |= dict.fromkeys((signal.SIGUSR1, signal.SIGUSR2), lambda number, frame: None)
    defaults = [number for number in handlers if signal.getsignal(number) == signal.SIG_DFL]
    for number in defaults:
        signal.signal(number, handlers[number])
    try:
        yield
    finally:
        for number in defaults:
            signal.signal(number, signal.SIG_DFL)
