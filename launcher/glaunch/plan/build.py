"""From a job to the plan for this node."""

import os
from collections.abc import Mapping
from dataclasses import replace

from glaunch import messages
from glaunch.config import values
from glaunch.config.job import Job
from glaunch.config.option import flag_name
from glaunch.errors import GlaunchError, UsageError
from glaunch.plan import environment, preflight
from glaunch.plan.command import with_local_rank, worker_argv
from glaunch.plan.meeting import meeting_of
from glaunch.plan.model import Plan, Worker
from glaunch.plan.worker_count import worker_count
from glaunch.registry.registry import Registry, blamed_on, wrong_result

_UNSUPPORTED_VARIABLES = {
    "TORCHELASTIC_ENABLE_FILE_TIMER": "glaunch runs no watchdog timer server",
    "TORCHELASTIC_HEALTH_CHECK_PORT": "glaunch runs no health check server",
}


def plan_node(job: Job, run_id: str, registry: Registry) -> Plan:
    inherited = {**os.environ, **job.env}
    meeting = meeting_of(job, run_id)
    preflight.check_interpreter(job, inherited)
    size = worker_count(job, inherited)
    _check_settings(job, size)
    commands = [worker_argv(job, local_rank) for local_rank in range(size)]
    for script in dict.fromkeys(with_local_rank(job.script, local_rank) for local_rank in range(size)):
        preflight.check_script(job, script, inherited)

    defaults = environment.defaults(size, inherited)
    at_a_terminal = os.isatty(0) and "PYTHONBREAKPOINT" not in inherited
    workers = []
    for local_rank, argv in enumerate(commands):
        identity = environment.identity(job, meeting, local_rank, size, inherited)
        # Without standard input the debugger would quit at once, and so end the job under the user's hands.
        debugging = {"PYTHONBREAKPOINT": "0"} if at_a_terminal and local_rank != job.stdin_rank else {}
        worker = Worker(
            rank=meeting.node_rank * size + local_rank,
            local_rank=local_rank,
            node_rank=meeting.node_rank,
            argv=argv,
            env={**identity, **defaults, **debugging, **job.env} | identity,
        )
        if added := _plugin_variables(job, worker, registry):
            worker = replace(worker, env={**worker.env, **added, **job.env, **identity})
        workers.append(worker)
    return Plan(
        world_size=meeting.nodes * size,
        workers=tuple(workers),
        master_port=meeting.port,
        log_folder=_log_folder(job, meeting.name, run_id),
    )


def _check_settings(job: Job, size: int) -> None:
    if taken := sorted(environment.RESERVED.intersection(job.env)):
        raise UsageError(
            f"--env and [env] cannot set {taken[0]}: glaunch sets it for each worker. "
            "Use flags such as --nproc-per-node, --node-rank and --master-port."
        )
    if job.stdin_rank >= size:
        raise UsageError(
            f"--stdin-rank {job.stdin_rank} is out of range: the local ranks are 0 to {size - 1}."
        )
    if job.local_ranks_filter and min(job.local_ranks_filter) >= size:
        messages.warn(f"--local-ranks-filter hides all output: the local ranks are 0 to {size - 1}.")
    for key in ("duplicate_stdout_filters", "duplicate_stderr_filters"):
        if getattr(job, key) and not job.tee:
            messages.note(f"{flag_name(key)} has no effect without --tee.")
    for name, why in _UNSUPPORTED_VARIABLES.items():
        if os.environ.get(name, "0") not in ("", "0"):
            messages.note(f"{name} has no effect: {why}.")


def _plugin_variables(job: Job, worker: Worker, registry: Registry) -> dict[str, str]:
    variables = {}
    for owner, result in registry.results("glaunch_worker_env", job=job, worker=worker):
        if not isinstance(result, Mapping):
            raise wrong_result(owner, "glaunch_worker_env", result, "a dict of variables")
        for name, value in result.items():
            if not isinstance(name, str) or name in environment.RESERVED or not name or "=" in name:
                raise GlaunchError(f"the plugin {owner} sets the variable {name!r}, which it may not.")
            with blamed_on(owner, f"the variable {name}"):
                variables[values.text(name)] = values.text(value)
    return variables


def _log_folder(job: Job, meeting_name: str, run_id: str) -> str | None:
    if job.log_dir is None or job.log_dir == os.devnull:
        return None
    if os.path.exists(job.log_dir) and not os.path.isdir(job.log_dir):
        raise UsageError(f"--log-dir {job.log_dir} is a file. Name a folder.")
    # The run id is this node's own, so nodes that share the folder never share a file.
    return os.path.join(os.path.abspath(job.log_dir), f"{meeting_name.replace(os.sep, '_')}_{run_id}")
