"""From a job to the plan for this node."""

import os
from collections.abc import Mapping
from dataclasses import replace

from glaunch import messages
from glaunch.config import values
from glaunch.config.job import Job
from glaunch.config.option import flag_name
from glaunch.errors import GlaunchError, UsageError
from glaunch.placement import choosing
from glaunch.placement.node import Node, host_if_read
from glaunch.placement.threads import invalid_variables
from glaunch.plan import environment, preflight
from glaunch.plan.command import with_local_rank, worker_argv
from glaunch.plan.meeting import meeting_of
from glaunch.plan.model import Plan, Worker, planned_ports
from glaunch.plan.ports import check_free
from glaunch.plan.worker_count import worker_count
from glaunch.registry.registry import Registry, blamed_on, wrong_result
from glaunch.runs.profiles import profiling_variables

_UNSUPPORTED_VARIABLES = {
    "TORCHELASTIC_ENABLE_FILE_TIMER": "glaunch runs no watchdog timer server",
    "TORCHELASTIC_HEALTH_CHECK_PORT": "glaunch runs no health check server",
}


def plan_node(job: Job, run_id: str, registry: Registry) -> Plan:
    """With `--machine`, nothing is checked against this machine's files and ports."""
    inherited = {**os.environ, **job.env}
    meeting = meeting_of(job, run_id)
    probe = _probe(job, inherited)
    size = worker_count(job, probe)
    _check_settings(job, size)
    commands = [worker_argv(job, local_rank) for local_rank in range(size)]
    for script in dict.fromkeys(
        with_local_rank(job.script, rank) for rank in range(0 if job.machine else size)
    ):
        preflight.check_script(job, script, inherited)

    node = Node(
        size,
        node_rank=meeting.node_rank,
        world_size=meeting.nodes * size,
        environ=inherited,
        host=host_if_read(probe),
    )
    places = choosing.places(job, node, registry)
    bindings = choosing.bindings(job, node, registry)
    devices = node.devices if host_if_read(node) else (None,) * size
    profiling = profiling_variables(job, run_id, inherited) if job.profile else {}
    workers = []
    for local_rank, rank in enumerate(node.ranks):
        worker = Worker(
            rank=rank,
            local_rank=local_rank,
            node_rank=meeting.node_rank,
            argv=commands[local_rank],
            env={},
            device=devices[local_rank],
            binding=bindings[local_rank],
            place=places[local_rank],
        )
        weak, strong = environment.variables(job, meeting, node, worker)
        strong |= profiling
        worker = replace(worker, env={**strong, **weak, **job.env, **strong})
        if added := _plugin_variables(job, worker, registry):
            worker = replace(worker, env={**worker.env, **added, **job.env, **strong})
        workers.append(worker)
    plan = Plan(
        world_size=node.world_size,
        workers=tuple(workers),
        master_port=meeting.port,
        log_folder=_log_folder(job, meeting.name, run_id),
        host=host_if_read(node),
        notes=tuple(node.notes),
    )
    _check_ports(job, plan)
    for name in invalid_variables(inherited):
        messages.warn(f"{name}={inherited[name][:20]!r} is not a thread count; using {workers[0].env[name]}.")
    return plan


def _probe(job: Job, inherited: Mapping[str, str]) -> Node:
    """The node before its number of workers is known."""
    if not job.machine:
        preflight.check_interpreter(job, inherited)
        return Node(1, environ=inherited)
    from glaunch.host.machine_file import read_machine

    return Node(1, environ=inherited, host=read_machine(job.machine))


def _check_ports(job: Job, plan: Plan) -> None:
    ports = planned_ports(plan)
    if plan.master_port in ports:
        raise UsageError(
            f"the master port {plan.master_port} is also planned as {ports[plan.master_port]}. "
            "Move --master-port or --start-port."
        )
    if not job.machine:
        check_free(ports)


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
    if job.profile_steps != Job.profile_steps and not job.profile:
        messages.note("--profile-steps has no effect without --profile.")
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
