"""Staying with a job from its creation to its end, and leaving none behind on Ctrl-C."""

import os
import time
from collections.abc import Iterator

import glaunch
from glaunch_plugins.aihc.client import Client
from glaunch_plugins.aihc.creation import await_listing
from glaunch_plugins.aihc.errors import AihcError
from glaunch_plugins.aihc.following import Follower
from glaunch_plugins.aihc.log_copy import LogCopy
from glaunch_plugins.aihc.pod_output import Transcript, outcome_of
from glaunch_plugins.aihc.settings import Settings
from glaunch_plugins.aihc.shipment import Shipment
from glaunch_plugins.aihc.stopping import STOP_DEADLINE

_INTERRUPTED = 130


class UnattendedError(glaunch.GlaunchError):
    """glaunch must leave, and the job may still be there. Its run stays open for `glaunch stop`."""


class Attendant:
    def __init__(
        self, launch: glaunch.Launch, shipment: Shipment, client: Client, settings: Settings
    ) -> None:
        job, run = launch.job, launch.run
        self._launch, self._run, self._shipment = launch, run, shipment
        self._client, self._settings = client, settings
        self._job_id: str | None = None
        self._follower: Follower | None = None
        self._transcript = Transcript(shipment.pods, shipment.world_size)
        # What a job was told in confidence, it may print.
        keeps_logs = job.log_dir != os.devnull and not settings.send_secrets
        self._copy = LogCopy(run.folder, job.log_size if keeps_logs else -1)

    @property
    def has_job(self) -> bool:
        return self._job_id is not None

    def see_through(self) -> glaunch.Outcome:
        """After Ctrl-C it raises `KeyboardInterrupt` only once the job has ended, or if there is none."""
        try:
            self._created(self._create())
            if self._launch.job.detach:
                return glaunch.Outcome(run_id=self._run.id, status="running", exit_code=0)
            return self._follow()
        except KeyboardInterrupt:
            self._stop()
            raise
        finally:
            follower = self._follower
            self._copy.close(is_whole=bool(follower and follower.is_finished and not follower.unread))

    def _create(self) -> str:
        try:
            return self._client.create_job(self._shipment.request["body"])
        except AihcError as error:
            if error.may_have_acted:
                raise UnattendedError(str(error)) from None
            raise

    def _created(self, job_id: str) -> None:
        self._job_id = job_id
        self._run.remember(job=job_id)
        glaunch.note(f"created the AIHC job {job_id}, named {self._shipment.name}.")

    def _follow(self, deadline: float | None = None) -> glaunch.Outcome:
        settings, job_id = self._settings, str(self._job_id)
        follower = self._follower = self._follower or Follower(
            self._client, job_id, poll=settings.poll, outage_limit=settings.outage_limit, is_new=True
        )
        try:
            self._launch.show(self._chunks(follower, deadline))
        except AihcError as error:
            if error.is_missing:
                raise glaunch.GlaunchError(f"job {job_id} was deleted before its result was known.") from None
            raise UnattendedError(f"{error} The job goes on without being followed.") from None
        if not (follower.job and follower.job.has_ended):
            raise UnattendedError(
                f"job {job_id} was told to stop, but has not ended yet.", exit_code=_INTERRUPTED
            )
        return outcome_of(self._run.id, follower.job.status, follower.endings)

    def _chunks(self, follower: Follower, deadline: float | None) -> Iterator[glaunch.LogChunk]:
        for pod, lines in follower.follow(deadline=deadline):
            self._copy.add(pod.node_rank, lines)
            yield from self._transcript.chunks(pod.node_rank, lines)

    def _stop(self) -> None:
        name = self._shipment.name
        try:
            if not self._job_id:
                glaunch.note(f"looking for the job {name}, in case it was created. Ctrl-C again leaves.")
                if not (found := await_listing(self._client, name)):
                    return
                self._created(found.id)
            glaunch.note(f"stopping job {self._job_id}. Ctrl-C again leaves without waiting.")
            self._client.stop_job(str(self._job_id))
        except (AihcError, KeyboardInterrupt) as error:
            problem = f"the job {name} may still be running. {error}".strip()
            raise UnattendedError(problem, exit_code=_INTERRUPTED) from None
        try:
            self._follow(time.monotonic() + STOP_DEADLINE)
        except KeyboardInterrupt:
            raise UnattendedError(f"job {self._job_id} was told to stop.", exit_code=_INTERRUPTED) from None
