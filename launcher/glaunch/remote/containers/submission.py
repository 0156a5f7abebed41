"""Creating a job in containers and staying with it, so that it never holds its machines for nobody."""

import os
import subprocess
import sys
import time
from collections.abc import Mapping
from contextlib import closing, suppress
from typing import TYPE_CHECKING, Any

from glaunch import messages
from glaunch.errors import LAUNCHER_FAILED, SIGNAL_BASE, GlaunchError, ServiceError
from glaunch.interrupts import signal_of
from glaunch.provider import Launch
from glaunch.remote.containers.job_run import ContainerRun
from glaunch.remote.containers.node import ContainerNode
from glaunch.remote.containers.parcel import Parcel
from glaunch.remote.containers.rescue import Rescue
from glaunch.remote.scheduler.creation import create_once
from glaunch.remote.scheduler.watcher import sleep_until
from glaunch.remote.shell.run import not_suspended
from glaunch.runs.outcome import Outcome, RunState, still_running

if TYPE_CHECKING:
    from glaunch.remote.containers.provider import ContainerProvider

_TRIES = 6
_FIRST_SIGNS = 30.0
"""How long a detached launch waits to see whether its containers can start."""


class Submission(ContainerRun):
    def __init__(self, provider: "ContainerProvider", launch: Launch, parcel: Parcel) -> None:
        super().__init__(provider, launch.run)
        self._launch, self._parcel = launch, parcel
        self._renewed_at: float | None = None
        """When the scheduler was last given a deadline, if the job has one."""
        self._has_started = False
        self._may_exist = False

    def run_job(self, request: Mapping[str, Any]) -> Outcome:
        self._remember()
        if self._parcel.needs_upload:
            self._upload()
        guard = _start_guard(self.run.id)
        try:
            outcome = self._see_through(request)
        except _LeftError as error:
            messages.warn(f"{error} glaunch stop {self.run.id} ends what is left of the job.")
            return still_running(
                self.run.id, error.exit_code
            )  # The guard tries that, once this process has gone.
        except BaseException:
            _dismiss(guard)
            raise
        _dismiss(guard)
        return outcome

    def _remember(self) -> None:
        run, setup, plan, bundle = self.run, self._parcel.spec.setup, self._parcel.plan, self._parcel.bundle
        _ = bundle.code  # A file that cannot be read is found before the job waits in a queue.
        run.remember(**setup.facts, **self.provider.locate())
        run.remember(code_folder=bundle.root, workdir=bundle.workdir, _base=plan.base, remote_folder=None)
        run.remember(volume=setup.store, _is_only_copy=plan.is_attached and not plan.has_volume)
        if not (plan.has_volume or self.provider.keeps_results):
            messages.note(
                "the job's files are only in its containers until it ends, and are lost if this machine or theirs "
                f"goes away. {self.provider.volume_advice} to keep them."
            )

    def _note_files(self) -> None:
        """From now on there may be something to fetch."""
        volume = self.run.facts["volume"]
        self.run.remember(remote_folder=f"{volume}/{self.run.id}" if volume else "the job's containers")

    def _upload(self) -> None:
        code = self._parcel.bundle.code
        messages.note(f"uploading the code ({messages.size_text(len(code))}) to {self.run.facts['volume']}.")
        with self.visit(self._launch.job.join_timeout) as nodes:
            nodes[0].connection.ask("place_code", code)
            self._note_files()

    def _see_through(self, request: Mapping[str, Any]) -> Outcome:
        try:
            self._create(request)
            with closing(self.crew):
                return self._detach() if self._launch.job.detach else self._follow()
        except _LeftError:
            raise
        except (GlaunchError, KeyboardInterrupt) as error:
            if self._may_exist and not self._has_started:
                self._take_back(error)
            raise

    def _create(self, request: Mapping[str, Any]) -> None:
        provider = self.provider
        # Stored first: by its name, the job is found even if glaunch is killed before it learns the id.
        self.run.remember(job_name=self._parcel.spec.name, _submitted=time.time())
        self.run.set_status(RunState.PENDING)
        job, self._may_exist, self._renewed_at = self.job, True, time.monotonic()
        try:
            self.created(
                create_once(
                    job.name, lambda: provider.create(job, request), lambda: provider.find(job), provider.poll
                )
            )
        except ServiceError as error:
            self._may_exist = error.may_have_acted
            raise
        for tries in range(1, _TRIES + 1):
            try:
                provider.furnish(self.job, request, self._parcel.spec.files)
                break
            except ServiceError as error:
                if tries == _TRIES or not error.is_transient:
                    raise
                time.sleep(provider.poll * 2**tries)
        messages.note(f"submitted {provider.title} job {self.job.id}.")
        self.crew.watcher.is_quiet, self.crew.watcher.on_phase = False, self.run.set_status

    def _take_back(self, error: BaseException) -> None:
        """No worker has run, so nothing is lost."""
        code = SIGNAL_BASE + signal_of(error) if isinstance(error, KeyboardInterrupt) else LAUNCHER_FAILED
        try:
            self.provider.cancel(self.job)
            self.provider.await_removal(self.job)
        except (ServiceError, KeyboardInterrupt) as second:
            raise _LeftError(str(error) or str(second) or "interrupted.", exit_code=code) from None

    def _detach(self) -> Outcome:
        """It stays until the containers run, or wait for room."""
        watcher, deadline = self.crew.watcher, time.monotonic() + min(_FIRST_SIGNS, self.provider.lease / 2)
        self.provider.set_deadline(self.job, None, None)
        had_upload = self.run.facts["remote_folder"]
        self._note_files()
        while time.monotonic() < deadline:
            sleep_until(watcher.pace.due)
            if watcher.look_if_due() and (state := watcher.state):
                if state.problem:
                    self.run.remember(remote_folder=had_upload)
                    raise GlaunchError(state.problem)
                if state.phase != RunState.PENDING or state.is_queued:
                    break
        return still_running(self.run.id)

    def _follow(self) -> Outcome:
        crew = self.crew
        crew.is_in_charge, crew.prepare = True, self._start
        try:
            try:
                with not_suspended(True):
                    self._launch.follow(self._goes_on, self._stop)
            except KeyboardInterrupt as interrupt:
                if self._goes_on(0):
                    raise _LeftError(
                        "the job has not ended yet.", exit_code=SIGNAL_BASE + signal_of(interrupt)
                    ) from None
                self.wind_up(fetches=True)
                raise
            for node in crew.nodes.values():
                if node.copy.problem and node.is_alive is False:
                    self._launch.show(node.uncopied_output())
            outcome = self.wind_up(fetches=True)
        except ServiceError as error:
            raise _LeftError(str(error)) from None
        if crew.problem and not outcome.attempts:
            raise crew.problem
        return outcome

    def _goes_on(self, pause: float) -> bool:
        is_on = self.crew.goes_on(pause)
        if self._has_started and not self.run.facts["remote_folder"]:
            self._note_files()
        with suppress(ServiceError):
            self._keep_deadline()
        return is_on

    def _stop(self) -> None:
        messages.note("stopping the job. Press Ctrl-C again to leave without waiting.")
        self.crew.stop()

    def _keep_deadline(self) -> None:
        """A holder that runs ends the job if no client comes. Until one does, the scheduler must."""
        state, lease = self.crew.watcher.state, self.provider.lease
        if not state or state.phase.has_ended:
            return
        if any(node.about and not node.lost_at for node in self.crew.nodes.values()):
            if self._renewed_at:
                self.provider.set_deadline(self.job, state, None)
                self._renewed_at = None
        elif not self._renewed_at and any(node.shell or node.is_lost for node in state.nodes):
            return
        elif not self._renewed_at or time.monotonic() - self._renewed_at > lease / 4:
            self._renewed_at = time.monotonic()
            self.provider.set_deadline(self.job, state, lease)

    def _start(self, node: ContainerNode) -> None:
        """In the node's thread. On a volume, another node may have unpacked the code."""
        if self.run.outcome_of_nodes():
            node.is_to_stop = True
            return
        self._has_started = True
        if not node.about["has_code"]:
            node.connection.ask("place_code", self._parcel.bundle.code)
        if not self._parcel.plan.has_volume:
            Rescue(self.run, node.index).restore(node)
        node.about.update(node.connection.ask("tell_holder", word="start"), has_code=True)


class _LeftError(GlaunchError):
    """glaunch must leave, and the job may still be there. Its run stays open for `glaunch stop`."""


def _start_guard(run_id: str) -> tuple[subprocess.Popen[bytes], int]:
    """A process that runs `glaunch stop` if this one is killed. The lease is for when the whole machine goes."""
    source, sink = os.pipe()
    guard = subprocess.Popen(
        ["sh", "-c", 'read -r _ || exec "$@"', "guard", sys.executable, "-m", "glaunch", "stop", run_id],
        stdin=source,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    os.close(source)
    return guard, sink


def _dismiss(guard: tuple[subprocess.Popen[bytes], int]) -> None:
    with suppress(OSError), open(guard[1], "wb") as pipe:
        pipe.write(b"\n")
    guard[0].wait()
