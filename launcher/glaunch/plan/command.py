"""A worker's command line."""

import re
import sys

from glaunch.config.job import Job
from glaunch.errors import UsageError

# Under torchrun's --run-path, sys.path starts with the folder of the torchrun command.
_RUN_PATH = (
    "import sys; sys.path[:1] = sys.path[:1] if sys.path[0] else [sys.executable.rpartition('/')[0]]; "
    "import runpy; del sys.argv[0]; runpy.run_path(sys.argv[0], run_name='__main__')"
)
_LOCAL_RANK = r"(\$?)(\$(?:\{local_rank\}|local_rank\b))"


def interpreter(job: Job) -> str:
    return job.python or sys.executable


def runs_directly(job: Job) -> bool:
    return job.no_python and not job.run_path


def worker_argv(job: Job, local_rank: int) -> tuple[str, ...]:
    words = [with_local_rank(word, local_rank) for word in (job.script, *job.args)]
    if job.run_path:
        return (interpreter(job), "-u", "-c", _RUN_PATH, *words)
    if job.no_python:
        if job.module:
            raise UsageError("--module needs Python, and --no-python turns it off. Drop one of the two.")
        return tuple(words)
    return (interpreter(job), "-u", *(["-m"] if job.module else []), *words)


def with_local_rank(word: str, local_rank: int) -> str:
    """Fill in `${local_rank}`. A doubled `$` keeps it as text."""
    if "local_rank" not in word:
        return word
    return re.sub(_LOCAL_RANK, lambda found: found[2] if found[1] else str(local_rank), word)
