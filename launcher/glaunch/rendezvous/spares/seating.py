"""Who sits where in the next attempt, and who is kept out, by the evidence so far."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

_STRIKES, _SLOW_TURNS = 2, 3
_SLOW_AT_ONCE = 4.0
_OVER = -1.0
_MEASURED = {"slow": "it has been slow for long", "link": "an all-reduce with its neighbours failed"}


class Member(NamedTuple):
    address: str
    port: int
    master_port: int
    """For the attempts in which it has seat 0."""
    host: str
    born: float
    """Tells a launcher from an earlier one of the same id."""
    machine: str
    """As its scheduler calls it."""


class Fault(NamedTuple):
    """What ended an attempt, if it lay with one seat."""

    seat: int
    kind: str
    signature: str
    """The same for faults that look alike."""
    after: float = 0
    """For how many seconds the attempt had run well."""


class Eviction(NamedTuple):
    why: str
    signature: str | None
    """Of the faults, unless the node is surely to blame. If they go on without it, they were the program's."""
    trial: float = _OVER
    """An attempt that runs well for longer than these seconds shows that the faults have gone with the node."""
    was_slow: bool = False


class Seating(NamedTuple):
    """It travels as JSON."""

    epoch: int
    seats: list[int]
    members: dict[int, Member]
    evicted: dict[int, Eviction]
    dead: list[int]
    suspect: tuple[int, int] | None = None
    """The node on which the last faults were, and how many in a row."""
    of_the_program: tuple[str, ...] = ()
    attempt: int = 0
    restarts: int = 0
    story: tuple[tuple[str, str, list[str]], ...] = ()
    """The kind, the text and the machines of each change from the seating before."""
    is_chosen: bool = False
    slow_turns: tuple[int, int] | None = None
    """The seat whose slowness has ended the last attempts, and how many in a row."""

    @classmethod
    def from_json(cls, fields: list[Any]) -> "Seating":
        own = cls(*fields)
        evicted = {int(node): Eviction(*entry) for node, entry in own.evicted.items()}
        return own._replace(members=members_from_json(own.members), evicted=evicted)

    def name(self, node: int) -> str:
        return f"node {node} ({self.members[node].host})" if node in self.members else f"node {node}"

    def machines(self, *nodes: int) -> list[str]:
        return [self.members[node].machine for node in nodes if node in self.members]


def members_from_json(members: Mapping[Any, Any]) -> dict[int, Member]:
    return {int(node): Member(*entry) for node, entry in members.items()}


def reseated(
    last: Seating, fault: Fault | None, healthy: Collection[int], unfit: Mapping[int, str]
) -> Seating | None:
    """`None` if there are too few nodes. `unfit` has why each of the others cannot take part."""
    seating = last._replace(story=(), slow_turns=None)
    if fault and fault.kind == "slow":
        seat, turns = last.slow_turns or (fault.seat, 0)
        seating = seating._replace(slow_turns=(fault.seat, turns + 1 if seat == fault.seat else 1))
    if fault:
        seating = _with_evidence(seating, fault)
    evicted, story, seats = dict(seating.evicted), list(seating.story), list(last.seats)
    unseated = [node for node in sorted(healthy) if node not in seats]
    free = [node for node in unseated if node not in evicted]
    # A node that is only under suspicion is better than none.
    doubted = {node for node, entry in evicted.items() if node in healthy and entry.signature}
    reserve = [node for node in unseated if node in doubted]
    # Seats that would be empty choose first.
    for seat, node in sorted(enumerate(last.seats), key=lambda pair: pair[1] in doubted):
        if node in healthy and node not in evicted:
            continue
        if free:
            spare = free.pop(0)
        elif node not in doubted:
            if not reserve:
                return None
            spare = reserve.pop(0)
        elif evicted[node].was_slow and (
            rested := [n for n in evicted if n in reserve and evicted[n].was_slow]
        ):
            # Slowness passes, so the node that has been out for it longest is worth another try.
            reserve.remove(spare := rested[0])
            evicted[node] = evicted[node]._replace(trial=_OVER)
        else:
            del evicted[node]
            continue
        seats[seat] = spare
        evicted.pop(spare, None)
        why = evicted[node].why if node in evicted else unfit[node]
        text = f"{seating.name(spare)} takes node rank {seat} from {seating.name(node)}: {why}."
        story.append(("evict", text, seating.machines(node)))
    return seating._replace(seats=seats, evicted=evicted, story=tuple(story))


def _with_evidence(seating: Seating, fault: Fault) -> Seating:
    node = seating.seats[fault.seat]
    if fault.kind == "device_hardware":
        return seating._replace(evicted={**seating.evicted, node: Eviction("its device is faulty", None)})
    evicted = {
        other: entry if fault.after <= entry.trial else entry._replace(trial=_OVER)
        for other, entry in seating.evicted.items()
    }
    seating = seating._replace(evicted=evicted)
    alike = [other for other, entry in evicted.items() if entry.signature == fault.signature]
    is_stuck = bool(seating.slow_turns and seating.slow_turns[1] >= _SLOW_TURNS)
    if cleared := [other for other in alike if is_stuck or evicted[other].trial != _OVER]:
        names = ", ".join(map(seating.name, cleared))
        text = f"the fault goes on without {names}, so it is the program's. That node is a spare again."
        return seating._replace(
            evicted={other: entry for other, entry in seating.evicted.items() if other not in cleared},
            of_the_program=(*seating.of_the_program, fault.signature),
            suspect=None,
            story=(("return", text, seating.machines(*cleared)),),
        )
    if fault.signature in seating.of_the_program:
        return seating
    strikes = seating.suspect[1] + 1 if seating.suspect and seating.suspect[0] == node else 1
    if strikes < _STRIKES and fault.kind not in _MEASURED:
        return seating._replace(suspect=(node, strikes))
    why = _MEASURED.get(fault.kind, f"the last {strikes} faults were there")
    # A script that resumes from a checkpoint meets its own fault again about as soon.
    trial = _SLOW_AT_ONCE if fault.kind == "slow" else 3 * fault.after + 60
    eviction = Eviction(why, fault.signature, trial, was_slow=fault.kind == "slow")
    return seating._replace(evicted={**evicted, node: eviction}, suspect=None)
