"""Give each local rank its own Triton cache, so that ranks do not wait for each other's locks."""

from dataclasses import dataclass
from pathlib import Path

import glaunch


@dataclass(frozen=True)
class Settings:
    root: Path = Path("~/.cache/triton-by-rank")


@glaunch.hookimpl
def glaunch_settings() -> type:
    return Settings


@glaunch.hookimpl
def glaunch_worker_env(worker: glaunch.Worker, settings: Settings) -> dict[str, str]:
    return {"TRITON_CACHE_DIR": str(settings.root.expanduser() / str(worker.local_rank))}
