"""`glaunch aihc ...`: a subcommand for each action of the API."""

import json
import sys
import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import wraps
from itertools import islice
from typing import Any

import click

import glaunch
from glaunch_plugins.aihc import charts, lookup, models, reports
from glaunch_plugins.aihc.account import Account
from glaunch_plugins.aihc.client import MANAGED_POOL, Client, create_request
from glaunch_plugins.aihc.following import Follower, Lines
from glaunch_plugins.aihc.reports import print_json
from glaunch_plugins.aihc.secrecy import check_request
from glaunch_plugins.aihc.settings import Settings
from glaunch_plugins.aihc.stopping import stop_and_wait
from glaunch_plugins.aihc.user_files import read_request
from glaunch_plugins.aihc.wording import chosen

_JOB_HELP = "JOB is a job's id, its name, or the id of the run that created it."
_POD_HELP = f"{_JOB_HELP} POD is a pod's name, its end such as worker-0, or a node's index."
_SAMPLES, _FINEST_STEP = 120, 15
_job = click.argument("job")
_since = click.option("--since", type=lookup.moment, metavar="TIME", help="As in 30m or 2026-01-31T09:00.")
_until = click.option("--until", type=lookup.moment, metavar="TIME", help="Likewise.")
_COMMANDS: list[click.Command] = []


def group(settings: Settings) -> click.Group:
    about = "Manage the jobs of a Baidu AIHC queue.\n\nTo start one: glaunch --on aihc train.py"
    return click.Group("aihc", _COMMANDS, help=about, context_settings={"obj": settings})


def _command(name: str, epilog: str | None = None) -> Callable[[Callable[..., None]], click.Command]:
    """A subcommand with the flags that all have. It gets the settings, with those flags applied, first."""

    def decorate(function: Callable[..., None]) -> click.Command:
        @wraps(function)
        def run(pool: str | None, queue: str | None, **arguments: Any) -> None:
            settings: Settings = click.get_current_context().obj
            function(
                replace(settings, pool=pool or settings.pool, queue=queue or settings.queue), **arguments
            )

        command = click.command(name, epilog=epilog)(run)
        command.params += [
            click.Option(["--pool"], metavar="ID", help="Instead of aihc.pool."),
            click.Option(["--queue"], metavar="QUEUE", help="Instead of aihc.queue."),
            click.Option(["--json", "as_json"], is_flag=True, help="Print JSON."),
        ]
        _COMMANDS.append(command)
        return command

    return decorate


def _found(settings: Settings, job: str) -> tuple[Client, str]:
    client = Account(settings).client()
    return client, lookup.job_id(client, job)


def _report(as_json: bool, sentence: str, **content: Any) -> None:
    if as_json:
        print_json(**content)
    else:
        print(sentence)


@_command("create", "FILE holds the body of a CreateJob request, as JSON or YAML.")
@click.argument("file")
@click.option("--name", help="Instead of the file's. No job of the queue may have it.")
@click.option("--dry-run", is_flag=True, help="Print the request and send nothing.")
def _create(settings: Settings, as_json: bool, file: str, name: str | None, dry_run: bool) -> None:
    """Create a job of any kind from a request of your own."""
    body = read_request(file) | ({"name": name} if name else {})
    account = Account(replace(settings, queue=settings.queue or models.text(body, "queue")))
    request = create_request(account.endpoint, account.pool, account.queue, body)
    check_request(request["body"], settings, account.secrets)
    if dry_run:
        print_json(request=request)
    else:
        job_id = account.client().create_job(body)
        _report(as_json, job_id, id=job_id, name=body["name"])


@_command("list")
@click.option("--status", metavar="STATE", help=f"Only these: {', '.join(models.STATUSES)}.")
@click.option("--name", metavar="TEXT", help="Only those whose name holds this.")
@click.option("--sort", type=click.Choice(["created", "finished"]), default="created", help="Which time.")
@click.option("--oldest-first", is_flag=True, help="Reverse the order.")
@click.option("-n", "--limit", type=click.IntRange(1, 10**9), metavar="N", help="Only the first N.")
def _list(
    settings: Settings,
    as_json: bool,
    status: str | None,
    name: str | None,
    sort: str,
    oldest_first: bool,
    limit: int | None,
) -> None:
    """List the queue's jobs, the newest first."""
    order = "asc" if oldest_first else "desc"
    found = (
        Account(settings).client().list_jobs(status=status, keyword=name, order_by=f"{sort}At", order=order)
    )
    jobs = list(islice(found, limit))
    print_json(jobs=jobs) if as_json else reports.print_jobs(jobs)


@_command("describe", _JOB_HELP)
@_job
def _describe(settings: Settings, as_json: bool, job: str) -> None:
    """Show a job, its pods and its timeline."""
    client, job_id = _found(settings, job)
    found = client.describe_job(job_id)
    print_json(job=found) if as_json else reports.print_job(found)


@_command("stop", _JOB_HELP)
@_job
def _stop(settings: Settings, as_json: bool, job: str) -> None:
    """Stop a job, and wait until it has ended."""
    client, job_id = _found(settings, job)
    found = client.describe_job(job_id, with_pods=False)
    verb = "had ended" if found.has_ended else "has ended"
    found = found if found.has_ended else stop_and_wait(client, job_id)
    _report(as_json, f"job {job_id} {verb}: {found.status}", id=job_id, status=found.status)


@_command("delete", _JOB_HELP)
@_job
@click.option("-f", "--force", is_flag=True, help="Stop it first if it has not ended.")
def _delete(settings: Settings, as_json: bool, job: str, force: bool) -> None:
    """Delete a job that has ended, with its logs."""
    client, job_id = _found(settings, job)
    if not (found := client.describe_job(job_id, with_pods=False)).has_ended:
        if not force:
            raise glaunch.UsageError(f"job {job_id} is still {found.status}. Stop it first, or add --force.")
        stop_and_wait(client, job_id)
    client.delete_job(job_id)
    _report(as_json, f"job {job_id} is deleted", id=job_id)


@_command("priority", f"{_JOB_HELP} PRIORITY is low, normal or high.")
@_job
@click.argument("priority")
def _priority(settings: Settings, as_json: bool, job: str, priority: str) -> None:
    """Change the priority of a queued job."""
    priority = chosen("priority", priority, models.PRIORITIES)
    client, job_id = _found(settings, job)
    client.set_priority(job_id, priority)
    if (status := client.describe_job(job_id, with_pods=False).status) != "Created":
        glaunch.note(f"a priority counts only while a job is queued, and this one is {status}.")
    _report(as_json, f"job {job_id} has {priority} priority", id=job_id, priority=priority)


@_command("events", _JOB_HELP)
@_job
@_since
@_until
def _events(settings: Settings, as_json: bool, job: str, since: float | None, until: float | None) -> None:
    """Show a job's events, such as why it is queued."""
    client, job_id = _found(settings, job)
    events = client.job_events(job_id, start=since, end=until)
    print_json(events=events) if as_json else reports.print_events(events)


@_command("pod-events", _POD_HELP)
@_job
@click.argument("pod", default="0")
@_since
@_until
def _pod_events(
    settings: Settings, as_json: bool, job: str, pod: str, since: float | None, until: float | None
) -> None:
    """Show a pod's events, such as a failed image pull."""
    client, job_id = _found(settings, job)
    events = client.pod_events(
        job_id, lookup.pod(client.describe_job(job_id), pod).name, start=since, end=until
    )
    print_json(events=events) if as_json else reports.print_events(events)


@_command("logs", _POD_HELP)
@_job
@click.argument("pod", required=False)
@click.option("-f", "--follow", is_flag=True, help="Go on until the job ends.")
@click.option("--search", metavar="TEXT", help="Only lines that hold this.")
@_since
@_until
def _logs(
    settings: Settings,
    as_json: bool,
    job: str,
    pod: str | None,
    follow: bool,
    search: str | None,
    since: float | None,
    until: float | None,
) -> None:
    """Print the log of one pod, or of all."""
    if follow and (since or until):
        raise glaunch.UsageError("--follow shows the whole log. Drop it, or drop --since and --until.")
    client, job_id = _found(settings, job)
    found = client.describe_job(job_id)
    only = lookup.pod(found, pod).name if pod is not None else None
    if not (follow or found.pods or found.history_pods):
        glaunch.note(f"job {job_id} has no pods: it is {found.status}.")
    follower = Follower(
        client,
        job_id,
        poll=settings.poll,
        outage_limit=settings.outage_limit,
        wants=lambda pod: only in (None, pod.name),
        narrowed_by={"keywords": None if follow else search, "start": since, "end": until},
    )
    pages = follower.follow() if follow else follower.so_far()
    if follow and search:
        pages = ((pod, [line for line in lines if search in line]) for pod, lines in pages)
    _print_lines(pages, as_json, is_prefixed=only is None and len(found.pods) != 1)


def _print_lines(pages: Iterable[Lines], as_json: bool, is_prefixed: bool) -> None:
    for pod, lines in pages:
        prefix = f"[{models.short_name(pod.name)}] " if is_prefixed else ""
        shown = (
            json.dumps({"format": 1, "pod": pod.name, "text": line}) if as_json else prefix + line
            for line in lines
        )
        sys.stdout.buffer.write("".join(f"{line}\n" for line in shown).encode(errors="replace"))
        sys.stdout.buffer.flush()


@_command("metrics", f"{_JOB_HELP} METRIC is GpuUsage if not given, or: {', '.join(models.METRIC_UNITS)}.")
@_job
@click.argument("metrics", metavar="[METRIC]...", nargs=-1)
@_since
@_until
@click.option("--step", type=lookup.seconds, metavar="TIME", help="Between samples, as in 30s.")
@click.option("--rate-interval", type=lookup.seconds, metavar="TIME", help="What a rate is averaged over.")
def _metrics(
    settings: Settings,
    as_json: bool,
    job: str,
    metrics: tuple[str, ...],
    since: float | None,
    until: float | None,
    step: float | None,
    rate_interval: float | None,
) -> None:
    """Draw a job's use of GPUs, memory or network."""
    names = [chosen("metric", name, models.METRIC_UNITS) for name in metrics or ["GpuUsage"]]
    client, job_id = _found(settings, job)
    described = client.describe_job(job_id, with_pods=False)
    end = until or described.finished or time.time()
    start = since or described.created or end - 3600
    step = step or max((end - start) / _SAMPLES, _FINEST_STEP)
    found = {
        name: client.metrics(job_id, name, start=start, end=end, step=step, rate_interval=rate_interval)
        for name in names
    }
    if as_json:
        print_json(
            metrics=[{"name": n, "unit": models.METRIC_UNITS[n], "series": s} for n, s in found.items()]
        )
        return
    for index, (name, series) in enumerate(found.items()):
        if sampled := [one for one in series if one.points]:
            print(end="\n" * bool(index))
            charts.draw(name, sampled)
        else:
            glaunch.note(f"job {job_id} has no samples of {name} in that time.")


@_command("nodes", _JOB_HELP)
@_job
def _nodes(settings: Settings, as_json: bool, job: str) -> None:
    """List the machines that a job runs on."""
    client, job_id = _found(settings, job)
    nodes = client.nodes(job_id)
    if as_json:
        print_json(nodes=nodes)
        return
    pods = client.describe_job(job_id).pods
    rows = [(node, ", ".join(pod.name for pod in pods if pod.node_name == node)) for node in nodes]
    reports.print_rows(("NODE", "PODS"), rows, f"job {job_id} has no nodes.")


@_command("terminal", _POD_HELP)
@_job
@click.argument("pod", default="0")
@click.option("--handshake-timeout", type=click.IntRange(1), metavar="SECONDS", help="To connect; 30.")
@click.option("--ping-timeout", type=click.IntRange(1, 3600), metavar="SECONDS", help="To stay idle; 900.")
def _terminal(
    settings: Settings,
    as_json: bool,
    job: str,
    pod: str,
    handshake_timeout: int | None,
    ping_timeout: int | None,
) -> None:
    """Print the address of a shell in a pod, for a WebSocket client."""
    client, job_id = _found(settings, job)
    name = lookup.pod(client.describe_job(job_id), pod).name
    url = client.web_terminal(job_id, name, handshake_timeout=handshake_timeout, ping_timeout=ping_timeout)
    glaunch.note(f"whoever has this address has a shell in {name}. Keep it to yourself.")
    print(json.dumps({"format": 1, "pod": name, "url": url}) if as_json else url)


@_command("pools")
def _pools(settings: Settings, as_json: bool) -> None:
    """List the region's resource pools."""
    pools = Account(settings).client().pools()
    print_json(pools=pools) if as_json else reports.print_pools(pools)


@_command("queues")
def _queues(settings: Settings, as_json: bool) -> None:
    """List the queues, with the values that pool and queue take."""
    client = Account(settings).client()
    pools = client.pools()
    if (only := click.get_current_context().params["pool"]) not in (None, MANAGED_POOL):
        only = chosen("pool", only, [pool.id for pool in pools])
    found = [
        ({"pool": MANAGED_POOL, "queue": q.id} if pool.is_managed else {"pool": pool.id, "queue": q.name}, q)
        for pool in pools
        if only in (None, pool.id, pool.is_managed and MANAGED_POOL)
        for q in client.queues(pool.id)
        if q.takes_jobs
    ]
    if as_json:
        print_json(queues=[{**where, "name": queue.name, "raw": queue.raw} for where, queue in found])
    else:
        reports.print_queues(found)
