"""PyTorch's Kineto traces: the file, its steps, and what the device or the CPU was doing."""

import gc
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from typing import Any

import msgspec

import glaunch
from glaunch_plugins.profiles import kineto_ops
from glaunch_plugins.profiles.files import as_columns, head_holds, read_json
from glaunch_plugins.profiles.kineto_events import Event, Steps, correlations
from glaunch_plugins.profiles.vocabulary import whole_numbers

_DEVICE = frozenset({"kernel", "gpu_memcpy", "gpu_memset", "Kernel", "Memcpy", "Memset"})
_LAUNCH = frozenset({"cuda_runtime", "cuda_driver", "Runtime"})
_CPU = frozenset({"cpu_op", "user_annotation", "Operator", "operator"})
_NOTED = ("ProfilerStep#", "gloo:", "nccl:", "c10d::")


class _Trace(msgspec.Struct, rename="camel"):
    trace_events: list[Event]
    distributed_info: dict[str, Any] = {}
    base_time_nanoseconds: int = 0
    unfinished_step: int | None = None
    host: str | None = msgspec.field(default=None, name="host_name")


class KinetoReader(glaunch.ProfileReader):
    name = "kineto"
    looks_for = "Kineto traces (JSON with traceEvents, plain or gzipped)"

    def find(self, files: Sequence[str]) -> Iterable[Sequence[str]]:
        marks = (b'"traceEvents"', b'"schemaVersion"')
        return [[path] for path in files if head_holds(path, marks)]

    def read(self, paths: Sequence[str], size_limit: int) -> glaunch.Recording:
        gc.disable()
        try:
            return _recording(read_json(paths[0], size_limit, _Trace))
        finally:
            gc.enable()


def _recording(trace: _Trace) -> glaunch.Recording:
    on_cpu: list[Event] = []
    on_device: list[Event] = []
    calls: list[Event] = []
    homes = dict.fromkeys(_CPU, on_cpu) | dict.fromkeys(_DEVICE, on_device) | dict.fromkeys(_LAUNCH, calls)
    for event in trace.trace_events:
        if event.cat in homes and event.ph == "X":
            homes[event.cat].append(event)
    if not (on_cpu or on_device):
        raise ValueError("it holds no events of PyTorch's profiler")
    noted = sorted((event for event in on_cpu if event.name.startswith(_NOTED)), key=lambda event: event.ts)
    steps = Steps(noted, trace.unfinished_step)
    launches = dict(zip(correlations(calls), calls, strict=True))
    launches.pop(None, None)
    launched = list(zip(on_device, map(launches.get, correlations(on_device), on_device), strict=True))

    info = trace.distributed_info
    groups = _groups(info)
    base_us = trace.base_time_nanoseconds / 1000
    # Where a rank is in one group only, that is the group of each operation that does not say.
    context = kineto_ops.Context(steps, base_us, groups[0][0] if len(groups) == 1 else None)
    kernels = [pair for pair in launched if _activity(pair[0].name) == "communication"]
    ops = [*kineto_ops.nccl_ops(kernels, noted, context, groups), *kineto_ops.gloo_ops(noted, context)]
    spans = _device_spans(launched, steps) if on_device else _cpu_spans(on_cpu, steps)
    first = (on_cpu or on_device)[0]
    device = on_device[0].pid if on_device else None
    return glaunch.Recording(
        rank=_whole(info.get("rank")),
        world_size=_whole(info.get("world_size")),
        began=seconds if (seconds := (base_us + first.ts) / 1e6) > 1e9 else None,
        process=str(first.pid),
        host=trace.host,
        device=_whole(device),
        tables={
            "ops": as_columns(" ".join(kineto_ops.Op._fields), ops),
            "steps": as_columns("step duration_us", steps.durations),
            "spans": as_columns("step activity start_us end_us", _merged(spans)),
            "groups": as_columns("group members description", groups),
        },
    )


def _whole(value: object) -> int | None:
    return value if type(value) is int else None


def _groups(info: dict[str, Any]) -> list[tuple[str, list[int] | None, str | None]]:
    size = min(_whole(info.get("world_size")) or 0, 1 << 20)
    if not (listed := info.get("pg_config")):
        return [("0", list(range(size)) or None, "default_pg")]
    groups = []
    for group in listed.values() if isinstance(listed, dict) else listed:
        # torch leaves out the ranks of a group that is the whole world.
        whole = list(range(size)) if group.get("pg_size") == size else None
        groups.append(
            (str(group.get("pg_name")), whole_numbers(group.get("ranks")) or whole, group.get("pg_desc"))
        )
    return groups


@cache
def _activity(name: str) -> str:
    if name.startswith("nccl") and "Kernel" in name:
        return "communication"
    return "other" if name.startswith(("Memcpy", "Memset", "dma")) or name.endswith("Sync") else "compute"


Span = tuple[int | None, str, float, float]


def _device_spans(launched: list[tuple[Event, Event]], steps: Steps) -> Iterator[Span]:
    """A kernel belongs to the step that launched it, which may be long over when it runs."""
    for event, launch in launched:
        if (step := steps.at(launch.ts)) is not None or not steps.durations:
            yield step, _activity(event.name), event.ts, event.ts + event.dur


def _cpu_spans(events: list[Event], steps: Steps) -> Iterator[Span]:
    for event in events:
        is_gloo = event.name.startswith("gloo:")
        is_work = event.cat != "user_annotation" and not event.name.startswith(
            (*_NOTED, "record_param_comms")
        )
        if (is_gloo or is_work) and ((step := steps.at(event.ts)) is not None or not steps.durations):
            yield step, "communication" if is_gloo else "compute", event.ts, event.ts + event.dur


def _merged(spans: Iterable[Span]) -> Iterator[Span]:
    by_kind: dict[tuple[int | None, str], list[tuple[float, float]]] = defaultdict(list)
    for step, activity, start, end in spans:
        by_kind[step, activity].append((start, end))
    for (step, activity), intervals in by_kind.items():
        intervals.sort()
        begun, reach = intervals[0]
        for start, end in intervals:
            if start > reach:
                yield step, activity, begun, reach
                begun = start
            if end > reach:
                reach = end
        yield step, activity, begun, reach
