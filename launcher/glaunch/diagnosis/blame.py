"""From pictures of all ranks to the ones that the others wait for."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from glaunch.diagnosis.shapes import Collective, Picture

_WAITING_FILES = ("torch/distributed/", "torch/nn/parallel/")


class Blame(NamedTuple):
    ranks: list[int]
    """Empty if nothing sets any rank apart."""
    why: str
    """What they do, to follow their names."""
    is_mismatch: bool = False


def blame(pictures: Sequence[Picture]) -> Blame:
    def having(test: Callable[[Picture], object]) -> list[int]:
        return [picture["rank"] for picture in pictures if test(picture)]

    if stopped := having(lambda p: p["state"] == "stopped"):
        return Blame(stopped, "stopped, as by SIGSTOP or a debugger")
    waiting = [picture for picture in pictures if is_waiting(picture)]
    if waiting and (busy := having(lambda p: p["state"] == "unresponsive" and not is_waiting(p))):
        return Blame(busy, "stuck in code that holds the GIL")
    if found := _by_collectives(pictures):
        return found
    if waiting and (
        working := having(lambda p: p["state"] == "running" and p["frames"] and not is_waiting(p))
    ):
        return Blame(working, "elsewhere, while the others wait in torch.distributed")
    if waiting and (gone := having(lambda p: p["state"] in ("ended", "exiting"))):
        return Blame(gone, "gone, while the others still wait in torch.distributed")
    living = [picture for picture in pictures if picture["state"] != "ended"]
    if len(living) == 1:
        return Blame([living[0]["rank"]], "stuck")
    if odd := _minority(living, lambda p: str(p["frames"])):
        return Blame([picture["rank"] for picture in odd], "at another place than the others")
    return Blame([], "")


def is_waiting(picture: Picture) -> bool:
    return bool(picture["pending"]) or any(
        file.startswith(_WAITING_FILES) for file, *_ in picture["frames"][-1:]
    )


def describe(pending: Collective) -> str:
    group = "" if pending["group"] == "0" else f" of group {pending['group']}"
    return pending["name"] + ("" if pending["is_p2p"] else f" #{pending['number']}") + group


def _by_collectives(pictures: Sequence[Picture]) -> Blame | None:
    calls: dict[tuple[str, int], list[Picture]] = defaultdict(list)
    for picture in pictures:
        if (pending := picture["pending"]) and not pending["is_p2p"]:
            calls[pending["group"], pending["number"]].append(picture)
    late: dict[int, tuple[Picture, str]] = {}
    for (group, number), callers in sorted(calls.items()):
        for picture in pictures:
            if (picture["issued"] or {}).get(group, number) < number:
                late.setdefault(picture["rank"], (picture, _call_of(callers[0])))
    # A rank that is late because it waits elsewhere only passes the wait on.
    if first := [entry for entry in late.values() if not is_waiting(entry[0])] or [
        entry for entry in late.values() if not entry[0]["pending"]
    ]:
        return Blame([picture["rank"] for picture, _ in first], f"missing from {first[0][1]}")
    for callers in calls.values():
        if len(set(map(_call_of, callers))) > 1:
            odd = _odd_callers(callers)
            other = next(picture for picture in callers if picture not in odd)
            why = f"in {_call_of(odd[0])}, where the others are in {_call_of(other)}"
            return Blame([picture["rank"] for picture in odd], why, is_mismatch=True)
    if late and all(picture["state"] == "running" for picture in pictures):
        odd = _minority([entry[0] for entry in late.values()], _call_of)
        ranks = [picture["rank"] for picture in odd] or list(late)
        return Blame(ranks, "waiting in one group while awaited in another", is_mismatch=True)
    return None


def _call_of(picture: Picture) -> str:
    return describe(picture["pending"]) if picture["pending"] else ""


def _odd_callers(callers: list[Picture]) -> list[Picture]:
    """Those that failed into a clean-up; else the fewest; else those that got further, as by skipping a call."""
    if len(failing := [picture for picture in callers if picture["handling"]]) not in (0, len(callers)):
        return failing
    if odd := _minority(callers, _call_of):
        return odd
    ahead = max(
        callers,
        key=lambda p: (
            p["steps"] or 0,
            _call_of(p).startswith("barrier "),
            p["at"]["line"] if p["at"] else 0,
        ),
    )
    return [picture for picture in callers if _call_of(picture) == _call_of(ahead)]


def _minority(pictures: Sequence[Picture], key: Callable[[Picture], Hashable]) -> list[Picture]:
    """All but the largest group, if there is one."""
    groups: dict[Hashable, list[Picture]] = defaultdict(list)
    for picture in pictures:
        groups[key(picture)].append(picture)
    nothing: list[Picture] = []
    largest, *rest = [*sorted(groups.values(), key=len, reverse=True), nothing]
    return [picture for group in rest for picture in group] if rest and len(largest) > len(rest[0]) else []
