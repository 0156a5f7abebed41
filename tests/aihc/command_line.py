"""Running glaunch against the stand-in, in this process where nothing needs a process of its own."""

import json
import sys

from glaunch.cli.main import _guarded
from support.project import Result


def configure(project, cloud, **more):
    """Give the project the stand-in's keys, and a config file that points at it."""
    project.env |= cloud.keys
    settings = {**cloud.settings, "poll": 0.002, **more}
    lines = [f"{key} = {_toml(value)}\n" for key, value in settings.items() if value is not None]
    project.write("glaunch.toml", "[plugins.aihc]\n" + "".join(lines))


def _toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{json.dumps(key)} = {_toml(item)}" for key, item in value.items()) + "}"
    return f"[{', '.join(map(_toml, value))}]" if isinstance(value, list) else json.dumps(value)


def run_here(project, monkeypatch, capfdbinary, words, env):
    with monkeypatch.context() as patch:
        patch.chdir(project.path)
        patch.setattr(sys, "argv", ["glaunch"])
        for name in ("HOME", "GLAUNCH_HOME", *(name for name in project.env if name.startswith("BCE_"))):
            patch.setenv(name, project.env[name])
        for name, value in env.items():
            patch.setenv(name, value)
        code = _guarded(list(map(str, words)))
    return Result(code, *capfdbinary.readouterr())
