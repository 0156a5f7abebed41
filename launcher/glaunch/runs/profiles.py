"""A run's profiles: finding them, and the report when the job has ended."""

import os
import sys
from collections.abc import Mapping
from contextlib import suppress

from glaunch import messages
from glaunch.config.job import Job
from glaunch.plan.profiling import profile_folder
from glaunch.runs import storage


def window_folder(run_folder: str, attempt: int, first: int, last: int) -> str:
    """For a profile that was asked for while the job ran."""
    return f"{profile_folder(run_folder)}/attempt-{attempt}-steps-{first}-{last}"


def window_folders(run_folder: str) -> list[str]:
    """The oldest first."""
    with suppress(OSError):
        names = [name for name in os.listdir(profile_folder(run_folder)) if name.startswith("attempt-")]
        names.sort(key=lambda name: [int(part) for part in name.split("-") if part.isdecimal()])
        return [f"{profile_folder(run_folder)}/{name}" for name in names]
    return []


def analysis_inputs(run_folder: str, log_folder: str | None) -> list[str]:
    """The run's newest traces, and the dumps that torch wrote at the last timeout of a collective."""
    from glob import escape, glob

    dumps: dict[int, list[str]] = {}
    for folder in filter(None, (run_folder, log_folder)):
        for pattern in ("attempt_*", "nodes/*/attempt_*"):
            for path in glob(f"{escape(folder)}/{pattern}/nccl_trace_rank_*"):
                dumps.setdefault(int(os.path.dirname(path).rpartition("_")[2]), []).append(path)
    windows = [folder for folder in window_folders(run_folder) if glob(f"{escape(folder)}/*.gz")]
    profiles = glob(f"{escape([profile_folder(run_folder), *windows][-1])}/rank*")
    if not dumps:
        return sorted(profiles)
    return sorted([*dumps[max(dumps)], *(path for path in profiles if not path.endswith(".flight.json"))])


def has_traces(run_folder: str) -> bool:
    """Those of `--profile`."""
    with suppress(OSError):
        return any(name.endswith(".trace.json.gz") for name in os.listdir(profile_folder(run_folder)))
    return False


def report_profile(job: Job, run_id: str, attempts: int) -> None:
    """Analyse in a child process, so that a launch never loads the analysis stack."""
    if not os.path.isdir(storage.record_folder(run_id)):
        messages.note("nothing was profiled: the traces go into the run record, which could not be written.")
        return
    folder = profile_folder(storage.record_folder(run_id))
    names = sorted(os.listdir(folder)) if os.path.isdir(folder) else []
    status: Mapping[str, object] = {}
    for name in [name for name in names if name.endswith(".status")][:1]:
        with suppress(*storage.DAMAGED):
            status = storage.read_document(os.path.join(folder, name))
    is_traced = has_traces(storage.record_folder(run_id))
    if why := _shortfall(job, status, is_traced):
        messages.note(why)
    if is_traced and status.get("attempt") not in (None, attempts - 1):
        messages.note(f"the profile is of attempt {status['attempt']}, since no later attempt saved one.")
    if is_traced:
        import subprocess

        from glaunch.system.linux import die_with_parent

        launcher = os.getpid()
        command = [
            sys.executable,
            "-m",
            "glaunch",
            "analyze",
            "--quiet",
            run_id,
            *(f"-p{name}" for name in job.plugin),
        ]
        with suppress(KeyboardInterrupt):  # The job's own outcome stands.
            subprocess.run(
                command, stdin=subprocess.DEVNULL, stdout=2, preexec_fn=lambda: die_with_parent(launcher)
            )


def _shortfall(job: Job, status: Mapping[str, object], is_traced: bool) -> str | None:
    first, last = job.profile_steps
    steps = status.get("steps")
    if status.get("problem"):
        return f"--profile stood aside: {status['problem']}."
    if not isinstance(steps, int):
        return None if is_traced else "nothing was profiled: no worker imported torch and ended normally."
    if steps == 0 and not is_traced:
        return "nothing was profiled: the job made no optimizer step. --profile-steps all profiles the whole run."
    if steps < first:
        return (
            f"nothing was profiled: the job ended after {messages.counted(steps, 'optimizer step')}, before steps "
            f"{first} to {last}. Try --profile-steps {min(2, steps)}-{steps}."
        )
    return (
        f"the job ended after step {steps}, so only steps {first} to {steps} were profiled."
        if steps < last
        else None
    )
