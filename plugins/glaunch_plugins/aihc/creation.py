"""Creating exactly one job through a call that has no idempotency key."""

import time
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

import glaunch
from glaunch_plugins.aihc.errors import AihcError
from glaunch_plugins.aihc.models import Job

if TYPE_CHECKING:
    from glaunch_plugins.aihc.client import Client

_ATTEMPTS = 3
# A new job may take a while to be listed. These are multiples of the client's pause: about 30 s in all.
_SEARCH_AFTER = (1, 2, 4, 8, 16, 32)


def jobs_named(client: "Client", name: str) -> list[Job]:
    """The oldest first. The service's own search also matches parts of names."""
    return [job for job in client.list_jobs(keyword=name, order="asc") if job.name == name]


def await_listing(client: "Client", name: str) -> Job | None:
    """The job of a request that got no clear answer. It raises unless its last search succeeded."""
    for multiple in _SEARCH_AFTER:
        time.sleep(client.pause * multiple)
        try:
            if found := jobs_named(client, name):
                return found[0]
        except AihcError as error:
            if not error.is_transient or multiple == _SEARCH_AFTER[-1]:
                raise
    return None


def create_once(client: "Client", name: str, send: Callable[[], str]) -> str:
    """`send` makes one request and gives the job's id."""
    try:
        taken = jobs_named(client, name)
    except AihcError as error:
        error.may_have_acted = False
        raise
    if taken:
        raise glaunch.UsageError(
            f"the queue already has a job named {name}: {taken[0].id}. Choose another name: only by a name of "
            "its own can a job be found when AIHC's answer is lost."
        )
    in_doubt = False
    for attempt in range(_ATTEMPTS):
        try:
            job_id = send()
        except AihcError as error:
            failure = error
        else:
            return _alone(client, name, job_id) if in_doubt else job_id
        # After one unclear answer, even a refusal may mean that the name is now taken.
        in_doubt |= failure.may_have_acted
        if in_doubt and (found := _search(client, name, failure)):
            return _alone(client, name, found.id) if attempt else found.id
        if not failure.is_transient:
            break
        time.sleep(client.pause * 2**attempt)
    failure.may_have_acted = False
    raise failure


def _search(client: "Client", name: str, failure: AihcError) -> Job | None:
    glaunch.warn(f"{failure} Looking for a job named {name}, in case it was created.")
    try:
        return await_listing(client, name)
    except AihcError as error:
        raise AihcError(
            f"the job {name} may or may not have been created, so it was not sent again: {error} "
            f"Look for it with: glaunch aihc list --name {name}",
            status=error.status,
            code=error.code,
            request_id=error.request_id,
            may_have_acted=True,
        ) from None


def _alone(client: "Client", name: str, job_id: str) -> str:
    """Stop what an earlier attempt has created after all."""
    with suppress(AihcError):
        for twin in jobs_named(client, name):
            if twin.id != job_id and not twin.has_ended:
                glaunch.warn(
                    f"an earlier attempt created {twin.id} after all. Stopping it; {job_id} goes on."
                )
                client.stop_job(twin.id)
        return job_id
    glaunch.warn(f"an earlier attempt may have created a second job. See: glaunch aihc list --name {name}")
    return job_id
