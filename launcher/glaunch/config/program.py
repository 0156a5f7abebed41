"""Telling a command, a shell script or `python app.py` from a Python script."""

import os
import re
from contextlib import suppress
from typing import Any

from glaunch.config.job import Job

_PYTHON = r"python(3(\.\d+)?)?"
_MISTAKEN_FOR_COMMANDS = ("ps", "ls", "kill")


def how_to_run(job: Job) -> dict[str, Any]:
    """The settings that say it plainly. There are none for a Python script, or if the user has said how."""
    script = job.script
    if job.module or job.no_python or job.run_path or script.endswith(".py") or not script:
        return {}
    if re.fullmatch(_PYTHON, os.path.basename(script)) and (os.sep in script or not os.path.exists(script)):
        return _of_python(job)
    if os.path.isfile(script):
        return _of_file(job)
    from shutil import which

    is_command = not os.path.exists(script) and which(script, path=job.env.get("PATH"))
    return {"no_python": True} if is_command and script not in _MISTAKEN_FOR_COMMANDS else {}


def _of_python(job: Job) -> dict[str, Any]:
    words = job.args[1:] if job.args[:1] == ("-u",) else job.args
    is_module = words[:1] == ("-m",)
    words = words[is_module:]
    if not words or words[0].startswith("-"):
        return {"no_python": True}
    return {"python": job.script, "module": is_module, "script": words[0], "args": words[1:]}


def _of_file(job: Job) -> dict[str, Any]:
    first = b""
    with suppress(OSError), open(job.script, "rb") as file:
        first = file.readline(256)
    is_program = first.startswith((b"\x7fELF", b"#!")) and not re.match(rb"#!.*(python|\buv\b)", first)
    if is_program and os.access(job.script, os.X_OK):
        return {"no_python": True, "script": os.path.join(os.curdir, job.script)}
    if job.script.endswith((".sh", ".bash")) or re.match(rb"#!.*\b(ba)?sh\b", first):
        return {"no_python": True, "script": "bash", "args": (job.script, *job.args)}
    return {}
