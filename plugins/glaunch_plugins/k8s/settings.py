"""`[plugins.k8s]`."""

import re
from dataclasses import dataclass, field
from pathlib import Path

import glaunch

QUANTITY = r"(\d+(?:\.\d+)?)([mkMGT]|[KMGT]i)?"


@dataclass(frozen=True)
class Settings:
    context: str | None = None
    namespace: str | None = None
    image: str | None = None
    pull_secrets: tuple[str, ...] = ()
    python: str = "python3"
    user: int | None = 1000
    gpus: int = 0
    gpu_resource: str = "nvidia.com/gpu"
    cpu: str | None = None
    memory: str | None = None
    shm: str | None = None
    rdma: str | None = None
    """A resource's name, and `=COUNT` if that is not 1."""
    node_selector: dict[str, str] = field(default_factory=dict)
    volumes: dict[str, str] = field(default_factory=dict)
    """A claim, `secret/NAME` or `configmap/NAME`, with its path in the pod."""
    pvc: str | None = None
    keeps_results: bool = False
    queue: str | None = None
    scheduler: str | None = None
    priority_class: str | None = None
    pod_template: Path | None = None
    lease: str = "2m"

    def __post_init__(self) -> None:
        for name, example in (("cpu", "8 or 500m"), ("memory", "64Gi"), ("shm", "16Gi")):
            value = getattr(self, name)
            # Kubernetes would take a memory of 64 for bytes, and of 512m for half a byte.
            if value and not (re.fullmatch(QUANTITY, value) and (name == "cpu" or value[-1] in "kMGTi")):
                raise ValueError(f"{name} cannot be {value!r}: expected an amount such as {example}")
        if self.gpus < 0 or (self.user or 0) < 0 or glaunch.parse_duration(self.lease) < 5:
            raise ValueError("gpus and user are whole numbers from 0, and lease is at least 5 s")
        for source, path in self.volumes.items():
            if source.rpartition("/")[0] not in ("", "secret", "configmap") or not path.startswith("/"):
                raise ValueError(
                    f"volumes cannot have {source}={path}: expected CLAIM=/PATH or secret/NAME=/PATH"
                )
