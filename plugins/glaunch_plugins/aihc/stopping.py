"""Stopping a job and seeing it end."""

import time

import glaunch
from glaunch_plugins.aihc.client import Client
from glaunch_plugins.aihc.models import Job

STOP_DEADLINE = 180


def stop_and_wait(client: Client, job_id: str) -> Job:
    client.stop_job(job_id)
    deadline, pause = time.monotonic() + STOP_DEADLINE, client.pause
    while not (job := client.describe_job(job_id)).has_ended:
        if time.monotonic() > deadline:
            raise glaunch.GlaunchError(
                f"job {job_id} was told to stop, but after {STOP_DEADLINE} s it is still {job.status}. "
                f"Look again with: glaunch aihc describe {job_id}"
            )
        time.sleep(pause)
        pause = min(pause * 1.5, client.pause * 10)
    return job
