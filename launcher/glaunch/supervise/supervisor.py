"""Running a plan on this node: attempt after attempt, until the job has an outcome."""

import os
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from dataclasses import replace

from glaunch import messages
from glaunch.config.job import Job
from glaunch.errors import SIGNAL_BASE, TIMED_OUT
from glaunch.masking import scrubbed
from glaunch.output.relay import Relay
from glaunch.output.routing import Routing
from glaunch.plan.model import Plan, attempt_folder, for_attempt, planned_ports
from glaunch.plan.ports import HeldPort
from glaunch.runs.outcome import Outcome, WorkerExit, ending
from glaunch.runs.record import Record
from glaunch.runs.retention import remove_old_attempts
from glaunch.runs.storage import disk_use
from glaunch.supervise import error_files
from glaunch.supervise.attempt import Attempt
from glaunch.supervise.file_limit import raise_file_limit
from glaunch.supervise.keeper_link import KeeperLink
from glaunch.supervise.signals import SignalQueue
from glaunch.supervise.watch import Watch

_STALLED_READER = 2.0
_HIDDEN_LINES_SHOWN = 12


def supervise(job: Job, plan: Plan, record: Record, on_started: Callable[[Plan], None]) -> Outcome:
    """`on_started` gets the first attempt's plan once its workers run, for work that can wait until then."""
    with suppress(OSError, ValueError, AttributeError):
        sys.stdout.flush()
    file_limits = raise_file_limit(len(plan.workers))
    with ExitStack() as stack:
        if os.isatty(0):
            from glaunch.output.pseudo_terminal import keyboard_restored

            stack.enter_context(keyboard_restored())
        signals = stack.enter_context(closing(SignalQueue(job.signals_to_handle)))
        keeper = KeeperLink(file_limits)
        stack.callback(lambda: keeper.close(wait=keeper.is_empty))
        routing = Routing(job, plan, record.folder, record.secrets)
        relay = stack.enter_context(closing(Relay(routing.consoles)))
        stack.enter_context(messages.routed_to(relay.say))
        watch = stack.enter_context(
            closing(Watch(signals, keeper, relay, job.time_limit, routing.fit_terminals))
        )
        return _Supervisor(job, plan, record, watch, keeper, relay, routing).run(on_started)


class _Supervisor:
    def __init__(
        self,
        job: Job,
        plan: Plan,
        record: Record,
        watch: Watch,
        keeper: KeeperLink,
        relay: Relay,
        routing: Routing,
    ) -> None:
        self._job, self._plan, self._record = job, plan, record
        self._watch, self._keeper, self._relay, self._routing = watch, keeper, relay, routing
        self._log_sizes: dict[int, int] = {}

    def run(self, on_started: Callable[[Plan], None]) -> Outcome:
        number = 0
        while True:
            attempt = self._run_attempt(number, on_started if number == 0 else None)
            may_restart = (
                number < self._job.max_restarts and not self._watch.is_ending and self._keeper.is_empty
            )
            restarts = attempt.failure is not None and may_restart
            failure = attempt.failure and self._report(attempt, attempt.failure, restarts)
            self._record.attempt_ended(attempt.exits, failure)
            if not restarts:
                self._wait_for_output()
                return self._outcome(attempt, failure)
            self._make_room_for_logs(number)
            number += 1

    def _run_attempt(self, number: int, on_started: Callable[[Plan], None] | None) -> Attempt:
        with ExitStack() as stack:
            port = self._plan.master_port
            if self._plan.workers[0].rank == 0:
                port = (held := HeldPort(port, avoid=planned_ports(self._plan))).number
                stack.callback(held.release)
            assert port is not None
            plan = for_attempt(self._plan, number, port, self._routing.error_folder)
            attempt = Attempt(self._job, plan, number, self._watch, self._keeper, self._relay, self._routing)
            messages.trace(f"attempt {number}: starting {len(plan.workers)} workers, master port {port}")
            started = time.time()
            try:
                attempt.start()
                if on_started:
                    on_started(plan)
                self._record.attempt_started(started, port, attempt.pids, self._routing.log_folder)
                attempt.wait()
            except Exception:
                attempt.kill()
                raise
            finally:
                self._relay.finish()
                self._wait_for_output()
            return attempt

    def _wait_for_output(self) -> None:
        """Wait for a slow reader as any program would. Once the job is to end, not for one that has stalled."""
        watch, relay = self._watch, self._relay
        watch.until(lambda: relay.is_idle or watch.is_ending)
        progress = None
        while progress != relay.progress:
            progress = relay.progress
            watch.until(lambda: relay.is_idle, _STALLED_READER)

    def _report(self, attempt: Attempt, failure: WorkerExit, restarts: bool) -> WorkerExit:
        """Tell the user about the first failure, and return it with its exception."""
        paths = [worker.env["TORCHELASTIC_ERROR_FILE"] for worker in attempt.plan.workers]
        if self._record.secrets and not self._routing.log_folder:
            for path in paths:
                error_files.mask_secrets_in(path, self._record.secrets)
        if content := error_files.read_error_file(paths[failure.local_rank]):
            failure = replace(
                failure, error=scrubbed(error_files.exception_in(content), self._record.secrets)
            )
            if not restarts:
                error_files.pass_up(
                    content, SIGNAL_BASE - failure.exit_code if failure.signal else failure.exit_code
                )

        lines = [f"rank {failure.rank} (pid {failure.pid}) {ending(failure.exit_code, failure.signal)}"]
        lines[0] += (
            f": {failure.error.strip().splitlines()[0]}" if failure.error and failure.error.strip() else "."
        )
        if hidden := attempt.streams[failure.rank][1].tail.decode(errors="replace").rstrip():
            hidden = scrubbed(hidden, self._record.secrets)
            lines.append("  Its standard error was not shown. It ends with:")
            lines += [f"  | {line}" for line in hidden.splitlines()[-_HIDDEN_LINES_SHOWN:]]
        if restarts:
            lines.append(f"  Restarting all workers ({attempt.number + 1} of {self._job.max_restarts}).")
        elif self._routing.record_folder:
            lines.append(f"  Its output: glaunch logs {self._record.run_id} --rank {failure.rank}")
        (messages.warn if restarts else messages.error)("\n".join(lines))
        return failure

    def _make_room_for_logs(self, ended: int) -> None:
        if folder := self._routing.record_folder:
            self._log_sizes[ended] = disk_use(attempt_folder(folder, ended))
            remove_old_attempts(folder, self._log_sizes, self._job.log_size)

    def _outcome(self, attempt: Attempt, failure: WorkerExit | None) -> Outcome:
        was_denied_a_restart = attempt.number < self._job.max_restarts and self._watch.is_ending
        if failure and not was_denied_a_restart:
            status, code = "failed", failure.exit_code
        elif not failure and not attempt.was_cut_short:
            status, code = "succeeded", 0
        elif self._watch.ending_signal:
            status, code = "stopped", SIGNAL_BASE + self._watch.ending_signal
        else:
            status, code = "timed-out", TIMED_OUT
        return Outcome(
            run_id=self._record.run_id,
            status=status,
            exit_code=code,
            attempts=attempt.number + 1,
            failure=failure,
        )
