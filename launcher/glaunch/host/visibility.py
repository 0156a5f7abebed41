"""From the visibility variables to the devices that a worker sees, in its order."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from glaunch.host.device_kinds import ACCELERATOR_KINDS
from glaunch.host.model import Device, Host


def visible_devices(host: Host, environ: Mapping[str, str]) -> tuple[Device, ...]:
    reachable = [device for device in host.accelerators if device.index is not None]
    kind = next((kind for kind in ACCELERATOR_KINDS if any(d.kind == kind for d in reachable)), None)
    devices = sorted((device for device in reachable if device.kind == kind), key=lambda d: d.index or 0)
    if kind == "nvidia":
        devices = _chosen(devices, environ.get("CUDA_VISIBLE_DEVICES"))
    elif kind == "amd":
        devices = _chosen(devices, environ.get("ROCR_VISIBLE_DEVICES"))
        names = ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL")
        devices = _chosen(devices, next((environ[name] for name in names if name in environ), None))
    elif kind == "ascend" and "ASCEND_RT_VISIBLE_DEVICES" in environ:
        wanted = dict.fromkeys(entry.strip() for entry in environ["ASCEND_RT_VISIBLE_DEVICES"].split(","))
        devices = [device for entry in wanted for device in devices if str(device.index) == entry]
    return tuple(devices)


def _chosen(devices: Sequence[Device], variable: str | None) -> list[Device]:
    """CUDA's rules: the list ends at its first invalid entry, and a repeated one leaves no device."""
    if variable is None:
        return list(devices)
    chosen: dict[str, Device] = {}
    for entry in (entry.strip() for entry in variable.split(",")):
        if entry.isdecimal():
            fitting = [(str(int(entry)), device) for device in devices[int(entry) : int(entry) + 1]]
        elif entry.startswith("MIG-GPU-"):
            parent = entry[4:].partition("/")[0]
            fitting = [(entry, device) for device in devices if parent in device.uuids]
        else:
            owners = [(uuid, device) for device in devices for uuid in device.uuids] if len(entry) > 4 else []
            fitting = [(uuid, device) for uuid, device in owners if uuid.lower().startswith(entry.lower())]
        if len(fitting) != 1:
            break
        if fitting[0][0] in chosen:
            return []
        chosen.update(fitting)
    return list(chosen.values())
