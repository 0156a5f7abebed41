"""From the settings to the body of a `CreateJob` request."""

import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

import glaunch
from glaunch_plugins.aihc.client import LONGEST_NAME
from glaunch_plugins.aihc.models import Json
from glaunch_plugins.aihc.settings import Settings
from glaunch_plugins.aihc.wording import advice, chosen

GPU_MODELS = (
    *("a10_24g", "a100_40g", "a100_80g", "a800_80g", "h800_80g", "h20_96g", "h20_141g", "h20z_141g"),
    *("l20", "l40", "v100_16g", "v100_32g"),
)
_OTHER_CHIPS = ("kunlunxin.com/xpu", "baidu.com/xpu")
_SOURCE_NEEDS = {
    "pfs": ("name",),
    "bos": ("sourcePath",),
    "hostpath": ("sourcePath",),
    "cfs": ("cfsInstanceId", "cfsMountPoint"),
    "dataset": ("id",),
    "rapidfs": (),
    "emptydir": (),
}
_SOURCE_KEYS = ("type", "name", "id", "sourcePath", "mountPath", "options")
_SOURCE_OPTIONS = ("readOnly", "cfsInstanceId", "cfsMountPoint", "medium")


def job_name(settings: Settings, job: glaunch.Job, run_id: str) -> str:
    """It ends with the run's id, so no other job has it."""
    room = LONGEST_NAME - len(run_id) - 1
    if settings.name:
        if len(settings.name) > room or not re.fullmatch(r"[a-z][a-z0-9-]*", settings.name):
            raise glaunch.UsageError(
                f"aihc.name cannot be {settings.name[:100]!r}. Use up to {room} lower-case letters, digits and -, "
                "starting with a letter."
            )
        return f"{settings.name}-{run_id}"
    words = re.findall(r"[a-z0-9]+", (job.name or os.path.basename(job.script).removesuffix(".py")).lower())
    stem = "-".join(words if words and words[0][0].isalpha() else ["glaunch", *words])
    return f"{stem[:room].rstrip('-')}-{run_id}"


def job_body(
    settings: Settings,
    *,
    name: str,
    pods: int,
    workers: int,
    command: str,
    variables: Mapping[str, str],
    mounts: Sequence[Json],
    login: tuple[str, str] | None,
) -> dict[str, Any]:
    spec = {
        "image": _image(settings),
        "imageConfig": login and {"username": login[0], "password": login[1]},
        "replicas": pods,
        "resources": _resources(settings, workers),
        "enableRDMA": settings.rdma,
        "hostNetwork": settings.host_network,
        "envs": [{"name": key, "value": value} for key, value in variables.items()],
    }
    if settings.retention and not re.fullmatch(r"[1-9]\d*[mhd]", settings.retention):
        raise glaunch.UsageError(
            f"aihc.retention cannot be {settings.retention!r}. Write it as in 30m, 12h or 7d."
        )
    if settings.bccl and not (settings.rdma and pods > 1):
        raise glaunch.UsageError(
            "aihc.bccl needs aihc.rdma and two or more nodes. Add those, or turn it off."
        )
    tolerates_faults = settings.fault_tolerance
    body = {
        "name": name,
        "jobType": "PyTorchJob",
        "command": command,
        "priority": settings.priority,
        "labels": [{"key": key, "value": value} for key, value in settings.labels.items()],
        "datasources": list(mounts),
        "enableBccl": settings.bccl,
        "faultTolerance": True
        if tolerates_faults is None and settings.fault_tolerance_args
        else tolerates_faults,
        "faultToleranceArgs": None if tolerates_faults is False else settings.fault_tolerance_args,
        "retentionPeriod": settings.retention,
        "visibleScope": settings.visible_to and int(settings.visible_to == "queue"),
        "tensorboardConfig": settings.tensorboard and {"enable": True, **_table(settings.tensorboard)},
        "alertConfig": _table(settings.alert),
        "jobSpec": _given(spec),
    }
    return _merged(_given(body), settings.extra, "aihc.extra")


def data_sources(settings: Settings) -> list[Json]:
    return [
        _data_source(table, f"data source {index}") for index, table in enumerate(settings.datasources, 1)
    ]


def _data_source(table: Mapping[str, Any], where: str) -> Json:
    source = _table(table)
    if not isinstance(nested := source.pop("options", {}), Mapping):
        raise glaunch.UsageError(f"the options of {where} in aihc.datasources must be a table.")
    if unknown := [key for key in source if key not in (*_SOURCE_KEYS, *_SOURCE_OPTIONS)]:
        known = [_snake(key) for key in (*_SOURCE_KEYS, *_SOURCE_OPTIONS)]
        key = _snake(unknown[0])
        raise glaunch.UsageError(f"{where} in aihc.datasources has no key {key}. {advice(key, known)}")
    options = _table(nested) | {key: source.pop(key) for key in _SOURCE_OPTIONS if key in source}
    source = {key: str(value) for key, value in source.items()}
    kind = source["type"] = chosen("type of data source", source.get("type", ""), _SOURCE_NEEDS)
    if absent := [key for key in ("mountPath", *_SOURCE_NEEDS[kind]) if not (source | options).get(key)]:
        raise glaunch.UsageError(f"{where} in aihc.datasources needs {' and '.join(map(_snake, absent))}.")
    if not source["mountPath"].startswith("/"):
        raise glaunch.UsageError(f"the mount_path of {where} in aihc.datasources must start with /.")
    if not isinstance(options.get("readOnly", False), bool):
        raise glaunch.UsageError(f"the read_only of {where} in aihc.datasources must be true or false.")
    if kind == "bos":
        source["sourcePath"] = source["sourcePath"].removeprefix("bos:").lstrip("/")
    return {"name": "", **source, **_given({"options": options})}


def _image(settings: Settings) -> str:
    if not (image := (settings.image or "").strip()):
        raise glaunch.UsageError(
            "no image for AIHC is set. Give --set aihc.image=REGISTRY/NAME:TAG, or put image under [plugins.aihc]."
        )
    if ":" not in image.rpartition("/")[2] or len(image.split()) > 1 or "://" in image:
        raise glaunch.UsageError(
            f"aihc.image cannot be {image[:200]!r}. AIHC needs REGISTRY/NAME:TAG, with the tag."
        )
    return image


def _resources(settings: Settings, workers: int) -> list[Json]:
    amounts = {"cpu": settings.cpus, "memory": settings.memory, "sharedMemory": settings.shared_memory}
    if settings.gpus and not settings.gpu:
        raise glaunch.UsageError(f"aihc.gpus needs aihc.gpu, the model. {advice('', GPU_MODELS)}")
    if settings.gpu and settings.gpus != 0:
        amounts[_gpu_resource(settings.gpu)] = settings.gpus or workers
    return [{"name": name, "quantity": amount} for name, amount in amounts.items() if amount]


def _gpu_resource(given: str) -> str:
    """From `A800`, `a800_80g` or `baidu.com/a800_80g_cgpu`."""
    spelling = given.strip().lower()
    if spelling in _OTHER_CHIPS:
        return spelling
    model = re.sub(r"[- ]+", "_", spelling.removeprefix("baidu.com/").removesuffix("_cgpu")).removesuffix("b")
    fitting = [known for known in GPU_MODELS if model in (known, known.partition("_")[0])]
    if len(fitting) > 1:
        raise glaunch.UsageError(
            f"aihc.gpu = {given!r} fits several models. Choose from: {', '.join(fitting)}."
        )
    if fitting:
        return f"baidu.com/{fitting[0]}_cgpu"
    if not re.fullmatch(r"([a-z0-9.-]+/)?[a-z0-9][\w. -]{0,62}", spelling, re.ASCII):
        raise glaunch.UsageError(f"aihc.gpu cannot be {given[:100]!r}. {advice(model, GPU_MODELS)}")
    resource = (
        spelling
        if "/" in spelling
        else f"baidu.com/{re.sub('[- ]+', '_', spelling).removesuffix('_cgpu')}_cgpu"
    )
    glaunch.warn(
        f"{given!r} is no GPU model that glaunch knows, so the job asks for {resource} and may stay queued. "
        f"{advice(model, GPU_MODELS)}"
    )
    return resource


def _table(table: Mapping[str, Any]) -> dict[str, Any]:
    """Keys may be spelt as in the API, or as glaunch's other keys are."""
    return {re.sub(r"[-_](.)", lambda after: after[1].upper(), key): value for key, value in table.items()}


def _snake(key: str) -> str:
    return re.sub(r"[A-Z]", lambda capital: f"_{capital[0].lower()}", key)


def _given(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if value not in (None, "", [], {})}


def _merged(body: Json, extra: Json, where: str) -> dict[str, Any]:
    result = dict(body)
    for key, value in extra.items():
        if isinstance(body.get(key), Mapping) and isinstance(value, Mapping):
            result[key] = _merged(body[key], value, f"{where}.{key}")
        elif key in body:
            raise glaunch.UsageError(f"{where}.{key} would replace what glaunch sets. Use its own setting.")
        else:
            result[key] = value
    return result
