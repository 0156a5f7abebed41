"""`--on aihc`: a PyTorchJob whose pods each run glaunch."""

import os
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import glaunch
from glaunch_plugins.aihc.account import Account
from glaunch_plugins.aihc.attending import Attendant, UnattendedError
from glaunch_plugins.aihc.bos import Folder, Store
from glaunch_plugins.aihc.checks import checks
from glaunch_plugins.aihc.client import Client
from glaunch_plugins.aihc.creation import jobs_named
from glaunch_plugins.aihc.errors import AihcError
from glaunch_plugins.aihc.following import Follower
from glaunch_plugins.aihc.log_copy import copied_logs
from glaunch_plugins.aihc.models import Job
from glaunch_plugins.aihc.pod_output import Transcript, outcome_of
from glaunch_plugins.aihc.results import UPLOADS, Results
from glaunch_plugins.aihc.settings import Settings
from glaunch_plugins.aihc.shipment import Shipment
from glaunch_plugins.aihc.stopping import stop_and_wait

_WAITING = ("Created", "Scheduled", "Starting")
_LAST_SECONDS = 3600
"""How much of a long job's logs is searched for its exit code."""


class AihcProvider(glaunch.Provider):
    name = "aihc"

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._account = Account(settings)

    def prepare(self, launch: glaunch.Launch) -> glaunch.Request:
        self._shipment = Shipment(launch, self._settings, self._account)
        return glaunch.Request(details=self._shipment.details())

    def submit(self, launch: glaunch.Launch, request: glaunch.Request) -> glaunch.Outcome:
        run, shipment, client = launch.run, self._shipment, self._account.client()
        self._upload(run)
        if not self._settings.code:
            glaunch.note("the job runs the code in its image. To upload this folder, set aihc.code.")
        # Stored first: by its name, the job is found even if glaunch is killed before it learns the id.
        run.remember(job_name=shipment.name, endpoint=client.endpoint, pool=client.pool, queue=client.queue)
        run.remember(pods=shipment.pods, world_size=shipment.world_size, records=shipment.records)
        attendant = Attendant(launch, shipment, client, self._settings)
        try:
            outcome = attendant.see_through()
        except UnattendedError as error:
            glaunch.warn(str(error))
            return glaunch.Outcome(run_id=run.id, status="running", exit_code=error.exit_code)
        except (glaunch.GlaunchError, KeyboardInterrupt):
            self._collect(run) if attendant.has_job else self._remove_uploads(run)
            raise
        if outcome.status != "running":
            self._collect(run)
            if launch.job.profile and shipment.records:
                glaunch.note(
                    f"where that data source is mounted, run: glaunch analyze {shipment.records}/profile"
                )
        return outcome

    def check(self, launch: glaunch.Launch) -> Iterator[glaunch.Check]:
        return checks(self._settings, self._account)

    def status(self, run: glaunch.Run) -> str:
        try:
            if not (job_id := self._job_id(run)):
                return "pending" if run.status == "running" else run.status
            job = self._client(run).describe_job(job_id, with_pods=False)
        except AihcError as error:
            if error.is_missing:
                return "pending" if run.status == "running" else run.status
            raise
        if job.has_ended:
            return self._conclude(run, job).status
        return "pending" if job.status in _WAITING else "running"

    def logs(
        self, run: glaunch.Run, *, ranks: Collection[int] | None, follow: bool
    ) -> Iterator[glaunch.LogChunk]:
        world_size = run.facts.get("world_size")
        if world_size and (absent := [rank for rank in sorted(ranks or ()) if not 0 <= rank < world_size]):
            raise glaunch.UsageError(
                f"run {run.id} has no rank {absent[0]}: its ranks are 0 to {world_size - 1}."
            )
        if (pages := copied_logs(run.folder)) is None:
            if not (job_id := self._job_id(run)):
                glaunch.note(f"run {run.id} has no AIHC job{' yet' * (run.status == 'running')}.")
                return
            follower = self._follower(run, job_id, outage_limit=self._settings.outage_limit)
            pages = (
                (pod.node_rank, lines) for pod, lines in (follower.follow() if follow else follower.so_far())
            )
        transcript = Transcript(run.facts["pods"], world_size, ranks)
        for node, lines in pages:
            yield from transcript.chunks(node, lines)

    def stop(self, run: glaunch.Run) -> None:
        if run.status == "running" and "job" not in run.facts:
            super().stop(run)  # Its launcher knows best whether there is a job.
        elif job_id := self._job_id(run):
            try:
                self._conclude(run, stop_and_wait(self._client(run), job_id))
            except AihcError as error:
                if not error.is_missing:
                    raise

    def stacks(self, run: glaunch.Run) -> list[dict[str, Any]]:
        raise glaunch.UsageError(
            "AIHC gives no way to ask a pod from here. With --hang-timeout, a hang is explained in the job's logs."
        )

    def fetch(self, run: glaunch.Run, globs: Sequence[str]) -> glaunch.Fetched | None:
        if not run.facts.get("saves_files"):
            raise glaunch.UsageError(
                f"run {run.id} uploaded no code, so its files are where it wrote them: on its data sources, or gone "
                "with its pods."
            )
        if not run.facts.get("bucket"):
            return None
        if not run.outcome and self.status(run) in ("running", "pending"):
            raise glaunch.UsageError(
                f"run {run.id} has not ended, and its pods save their files only then. "
                f"Wait with: glaunch logs -f {run.id}"
            )
        fetched = self._bring(run, globs)
        if os.path.isdir(f"{run.folder}/profile"):
            glaunch.note(f"the traces are in the run's record. Read them with: glaunch analyze {run.id}")
        return fetched

    def _upload(self, run: glaunch.Run) -> None:
        shipment = self._shipment
        if not (uploads := shipment.uploads(self._account.secrets)):
            return
        run.remember(
            bucket=str(shipment.folder), bos_endpoint=self._account.bos_endpoint, saves_files=shipment.saves
        )
        if shipment.bundle and shipment.ships_code:
            run.remember(code_folder=shipment.bundle.root, workdir=shipment.bundle.workdir)
        what = "glaunch and the code" if shipment.ships_code else "glaunch"
        glaunch.note(
            f"uploading {what} ({sum(map(len, uploads.values())) / 2**20:.1f} MB) to {shipment.folder}."
        )
        store = self._store(run)
        for index, (name, data) in enumerate(uploads.items()):
            try:
                store.put(name, data)
            except (AihcError, KeyboardInterrupt):
                self._remove_uploads(run) if index else run.remember(bucket=None)
                raise

    def _remove_uploads(self, run: glaunch.Run) -> None:
        if run.facts.get("bucket"):
            with suppress(AihcError):
                for name in UPLOADS:
                    self._store(run).delete(name)
                run.remember(bucket=None)

    def _collect(self, run: glaunch.Run) -> None:
        if run.facts.get("bucket"):
            self._bring(run, ()).report()
            if run.facts["bucket"]:
                glaunch.note(
                    f"the rest stays in {run.facts['bucket']}. Get it with: glaunch fetch {run.id} '*'"
                )

    def _bring(self, run: glaunch.Run, globs: Sequence[str]) -> glaunch.Fetched:
        """The bucket keeps the run's folder for as long as it holds anything that is not here."""
        results = Results(run, self._store(run))
        fetched = results.fetch(globs)
        if fetched.is_complete and not fetched.unnamed:
            try:
                results.remove()
            except AihcError as error:
                glaunch.warn(str(error))
            run.remember(bucket=None)
        return fetched

    def _conclude(self, run: glaunch.Run, job: Job) -> glaunch.Outcome:
        is_long = job.finished and job.finished - (job.created or 0) > _LAST_SECONDS
        narrowed_by = {"start": job.finished - _LAST_SECONDS} if job.finished and is_long else {}
        follower = self._follower(run, job.id, outage_limit=0, narrowed_by=narrowed_by, is_quiet=True)
        for _ in follower.follow(only_if_ended=True):
            pass
        if not (follower.job and follower.is_finished):  # Fault tolerance has restarted it.
            return glaunch.Outcome(run_id=run.id, status="running", exit_code=0)
        run.conclude(
            outcome := outcome_of(run.id, follower.job.status, follower.endings), follower.job.finished
        )
        if not run.facts.get("saves_files"):
            self._remove_uploads(run)
        return outcome

    def _job_id(self, run: glaunch.Run) -> str | None:
        if "job" not in run.facts and "job_name" in run.facts:
            for job in jobs_named(self._client(run), run.facts["job_name"])[:1]:
                run.remember(job=job.id)
        return run.facts.get("job")

    def _client(self, run: glaunch.Run) -> Client:
        """For the queue that the run went to, whatever today's config says."""
        where = {key: run.facts[key] for key in ("endpoint", "pool", "queue")}
        return Account(replace(self._settings, **where)).client()

    def _follower(self, run: glaunch.Run, job_id: str, **choices: Any) -> Follower:
        return Follower(self._client(run), job_id, poll=self._settings.poll, **choices)

    def _store(self, run: glaunch.Run) -> Store:
        folder = Folder.parse(run.facts["bucket"])
        return Store(run.facts["bos_endpoint"], self._account.credentials, folder, self._settings.poll / 2)
