"""A plugin-based launcher for distributed PyTorch jobs.

The names in `__all__` are the public API. Each is imported on first use, which keeps start-up short.
"""

__version__ = "0.1.0"

# Not taken from `typing`: under `python -m glaunch` a file of the user's could still shadow that module.
TYPE_CHECKING = False

_HOMES = {
    "GlaunchError": "errors",
    "Job": "config.job",
    "Launch": "provider",
    "LogChunk": "runs.log_reader",
    "Outcome": "runs.outcome",
    "Plan": "plan.model",
    "Provider": "provider",
    "Request": "provider",
    "Run": "runs.run",
    "UsageError": "errors",
    "Worker": "plan.model",
    "WorkerExit": "runs.outcome",
    "hookimpl": "hookspecs",
    "launch": "python_launch",
    "warn": "messages",
}

__all__ = [
    "GlaunchError",
    "Job",
    "Launch",
    "LogChunk",
    "Outcome",
    "Plan",
    "Provider",
    "Request",
    "Run",
    "UsageError",
    "Worker",
    "WorkerExit",
    "hookimpl",
    "launch",
    "warn",
]

if TYPE_CHECKING:
    from glaunch.config.job import Job
    from glaunch.errors import GlaunchError, UsageError
    from glaunch.hookspecs import hookimpl
    from glaunch.messages import warn
    from glaunch.plan.model import Plan, Worker
    from glaunch.provider import Launch, Provider, Request
    from glaunch.python_launch import launch
    from glaunch.runs.log_reader import LogChunk
    from glaunch.runs.outcome import Outcome, WorkerExit
    from glaunch.runs.run import Run
else:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'glaunch' has no attribute {name!r}")
        from importlib import import_module

        return getattr(import_module(f"glaunch.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
