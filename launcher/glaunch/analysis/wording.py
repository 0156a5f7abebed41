"""The words of a finding about time: what a rank was doing, and what to try."""

from collections.abc import Mapping, Sequence
from typing import Any

from glaunch.analysis.api import Finding
from glaunch.host.cpu_lists import format_cpu_list
from glaunch.messages import escaped, format_duration

Site = tuple[str, int, str]
"""A file, a line and a function."""

GOODPUT_PARTS = {
    "waiting_us": "waiting",
    "startup_us": "start-up",
    "pauses_us": "evaluation and checkpoints",
    "stalls_us": "stalls",
    "restarts_us": "restarts",
    "ending_us": "after the last step",
}
_MOST_SAID = 3
_DOING = {
    "input": "waiting for input",
    "gc": "collecting garbage",
    "compute": "computing",
    "device": "on a slow device",
    "cpu_contention": "waiting for a CPU",
    "code": "in the script's own code",
}
_ADVICE = {
    "input": "Raise the DataLoader's num_workers, prepare the data ahead of time, or move it to a faster disk.",
    "gc": "Call gc.freeze() once the set-up is done, or collect at the same step on all ranks, and less often.",
    "compute": "Give the ranks equal work: batches and sequences of like size, and pipeline stages of like cost.",
    "device": "Check that GPU's cooling and power with nvidia-smi -q -d PERFORMANCE,TEMPERATURE.",
    "cpu_contention": "Look for other processes on its CPUs, too many threads or loader workers, or a CPU quota.",
    "code": "Take that work out of the loop, do it less often, or do it in the background.",
}
_PROFILE = "See where the time goes with glaunch profile, while the job runs."
_SPECIAL_ADVICE = {
    ("slowdown", "compute"): f"Check whether the inputs have grown, or the machine has slowed. {_PROFILE}",
    ("slowdown", None): f"The ranks wait longer, for the network or their devices. {_PROFILE}",
    ("stall", "compute"): "Look for an unusually large batch, or for work that is done only once.",
    ("stall", "input"): "Check the disk or the service that the data comes from.",
    (
        "stall",
        "code",
    ): "If that is a checkpoint, save it in the background. Otherwise look for a slow disk or service.",
    ("stall", None): "Look in the system's log at that time. --hang-timeout explains a stall while it lasts.",
    (
        "slow_rank",
        None,
    ): "Compare that rank with another in the merged trace. --profile records more than most traces hold.",
    (
        "uneven_work",
        None,
    ): "Compare the ranks in the merged trace. --profile records more than most traces hold.",
    (
        "host_bound",
        None,
    ): "Use larger batches, torch.compile or CUDA graphs, and keep .item() and other syncs out of the step.",
    (
        "uneven_stages",
        "compute",
    ): "Move layers from that stage to the lighter ones. The embedding and the loss count too.",
    (
        "exposed_communication",
        None,
    ): "Overlap it with compute, send less often or in lower precision, or keep the group on one node.",
    (
        "slow_link",
        None,
    ): "Check that link's cable, port and error counters, and test it with an all-reduce benchmark.",
    (
        "memory_growth",
        None,
    ): "Look for a list or cache that grows with each step, such as of losses without .item().",
    (
        "memory_growth",
        "device",
    ): "Look for tensors that are kept from step to step, such as losses without .item().",
}


def finding(
    kind: str,
    ranks: list[int],
    what: str,
    cause: str | None = None,
    site: Site | None = None,
    share: float | None = None,
    evidence: str = "",
) -> Finding:
    """A finding in glaunch's words, with advice. `what` starts its sentence, and `evidence` is further sentences."""
    file, line, function = site or (None, None, None)
    doing = "" if kind == "memory_growth" or (site and cause == "code") else _DOING.get(cause or "", "")
    where = f"at {escaped(site[0])}:{line} in {escaped(site[2])}" if site else ""
    ending = " ".join(filter(None, (doing, where)))
    return Finding(
        kind=kind,
        ranks=ranks,
        message=f"{what[0].upper()}{what[1:]}{', ' if ending else ''}{ending}. {evidence}".rstrip(),
        cause=cause,
        file=file,
        line=line,
        function=function,
        share=None if share is None else round(min(share, 1), 3),
        advice=_SPECIAL_ADVICE.get((kind, cause)) or _ADVICE.get(cause or "", _PROFILE),
    )


def urgency(kind: str, share: float | None) -> tuple[bool, bool, float]:
    """A key that sorts findings: first those that end a job, and then the costliest."""
    return kind != "hang", kind != "memory_growth", -(share or 0)


def named(ranks: Sequence[int]) -> str:
    listing = format_cpu_list(ranks)
    return f"rank{'s' * (len(ranks) != 1)} " + (
        listing if len(listing) < 80 else f"{listing[:70]}... ({len(ranks)} in all)"
    )


def loss_text(kind: str, ranks: Sequence[int], cost: str, *, is_lockstep: bool = True) -> str:
    """The start of a finding's sentence. `cost` is as in `48 ms a step (23%)`."""
    is_one = len(ranks) == 1
    who = named(ranks)
    if kind == "slow_rank" and is_lockstep:
        return f"{who} hold{'s' * is_one} the others up by {cost}"
    if kind == "slow_rank":
        return f"{who} {'is' if is_one else 'are'} slower than the others by {cost}"
    if kind == "uneven_work":
        return f"the late rank keeps changing, and holds the others up by {cost}"
    if kind == "uneven_stages":
        return f"the pipeline's stage on {who} holds the others up by {cost}"
    return f"{'the job loses' if is_one else 'all ranks lose'} {cost}"


def pace_text(latest: Mapping[str, Any]) -> str:
    """As in `1,200 steps of 210 ms`."""
    noun = {"batch": "batches", "heartbeat": "heartbeats"}.get(latest["unit"], "steps")
    return f"{latest['steps']:,} {noun}" + (
        f" of {short_time(latest['step_us'])}" if latest["step_us"] else ""
    )


def goodput_text(goodput: Mapping[str, float]) -> str:
    """As in `91% in steps; start-up 41 s, restarts 1m30s`."""
    parts = [
        f"{name} {short_time(goodput[key])}" for key, name in GOODPUT_PARTS.items() if goodput[key] >= 1e5
    ]
    return f"{goodput['share']:.0%} in steps" + "; " * bool(parts) + ", ".join(parts)


def closing_text(latest: Mapping[str, Any]) -> str:
    findings = latest["findings"]
    lines = [f"{found['message']}\n  {found['advice']}" for found in findings[:_MOST_SAID]]
    lines += [f"glaunch show has {len(findings) - _MOST_SAID} more."] * (len(findings) > _MOST_SAID)
    return f"{pace_text(latest)}. " + "\n  ".join(lines)


def short_time(microseconds: float) -> str:
    """As in `0.4 ms`, `210 ms`, `3.1 s` and `2m05s`."""
    if microseconds >= 60e6:
        return format_duration(microseconds / 1e6)
    value, unit = (microseconds / 1e3, "ms") if microseconds < 999_500 else (microseconds / 1e6, "s")
    return f"{value:.{0 if value >= 9.95 or not value else 1 if value >= 0.1 else 2}f} {unit}"
