"""From every node's evidence to the cause: the `cause` of `glaunch show --json`, and the words for it."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from glaunch.diagnosis import signs
from glaunch.diagnosis.blame import blame
from glaunch.diagnosis.shapes import Evidence, Picture
from glaunch.diagnosis.telling import exception_line, grouped, named, place_line, stack_lines
from glaunch.runs.outcome import ending

_HIDDEN_LINES_SHOWN = 12
_GROUPS_SHOWN = 5


class Finding(NamedTuple):
    cause: dict[str, Any]
    text: str
    failure: dict[str, Any] | None = None
    """The `WorkerExit` whose code is the job's."""


def of_failure(evidence: Sequence[Evidence]) -> Finding:
    """`evidence` is in the order in which the ranks' troubles became known."""
    failed = [found for found in evidence if found["exit_code"] or found["exception"]]
    real = [found for found in failed if not found["is_consequence"]]
    if real:
        return _of_rank(real[0], failed)
    # Every failure only points at another rank: one that has left, or one that never came.
    unfailed = [found for found in evidence if found not in failed]
    pictures = [found["picture"] for found in unfailed if found["picture"]]
    gone = [found for found in unfailed if found["exit_code"] == 0 or found["is_leaving"]]
    is_timeout = "time" in (exception_line(failed[0]["exception"]) or "time").lower()
    if gone and not (is_timeout and pictures):
        first = gone[0]
        how = "exited with code 0" if first["exit_code"] == 0 else "was exiting"
        lines = [
            f"{_who(first)} {how} while others still needed it.",
            *_followers(failed),
            signs.MISMATCH_ADVICE,
        ]
        return Finding(
            _cause("left", [first["rank"]], first, lines, failed, signs.MISMATCH_ADVICE),
            _text(lines),
            _exit(failed[0]),
        )
    if pictures and is_timeout and (ranks := blame([*pictures, _as_waiting(failed[0])]).ranks):
        found = next((found for found in unfailed if found["rank"] in ranks), None)
        if found and found["picture"]:
            culprit: Evidence = {**found, "at": found["picture"]["at"]}
            lines = [
                f"{_who(found)} kept the others waiting until their timeout.",
                *place_line(culprit["at"]),
            ]
            lines += [*_followers(failed), advice := "--hang-timeout would find this sooner."]
            cause = _cause("hang", ranks, culprit, lines, failed, advice)
            return Finding({**cause, "stacks": grouped(pictures)}, _text(lines), _exit(failed[0]))
    return _of_rank(failed[0], failed)


def of_hang(pictures: Sequence[Picture], timeout: float) -> Finding:
    found = blame(pictures)
    culprit = next((picture for picture in pictures if picture["rank"] in found.ranks), None)
    lines = [f"hang: no rank has made progress for {timeout:g} s."]
    advice = signs.MISMATCH_ADVICE if found.is_mismatch else None
    if culprit:
        who = _who(culprit) if len(found.ranks) == 1 else named(found.ranks)
        lines[0] += f" The job waits for {who}, {found.why}."
        lines += place_line(culprit["at"])
        if culprit["handling"]:
            lines.append(f"It is handling {exception_line(culprit['handling'])}")
    else:
        lines[0] += " No rank stands out."
        advice = "If they are working, raise --hang-timeout or call glaunch.heartbeat(); otherwise suspect the network."
    groups = grouped(pictures)
    others = [group for group in groups if not (culprit and group["ranks"] == found.ranks)]
    lines += [stack_lines(group)[0] for group in others[:_GROUPS_SHOWN]]
    lines += [f"{len(others) - _GROUPS_SHOWN} more stacks: see glaunch show."] * (len(others) > _GROUPS_SHOWN)
    lines += filter(None, [advice])
    return Finding(
        {**_cause("hang", found.ranks, culprit or {}, lines, [], advice), "stacks": groups}, _text(lines)
    )


def of_loss(text: str, host: str, ranks: Sequence[int]) -> dict[str, Any]:
    return _cause("lost_node", list(ranks), {"host": host}, [text], [], None)


def _of_rank(first: Evidence, failed: Sequence[Evidence]) -> Finding:
    def signature(found: Evidence) -> object:
        return found["exception"] and found["exception"]["type"], found["at"], found["signal"], found["kind"]

    alike = [
        found for found in failed if found is first or (first["at"] and signature(found) == signature(first))
    ]
    rest = [found for found in failed if found not in alike]
    how = "failed" if first["exit_code"] is None else ending(first["exit_code"], first["signal"])
    error = exception_line(first["exception"]) or (first["error"] or "").strip().partition("\n")[0]
    lines = [f"{_who(first)} {how}" + (f": {error}" if error else "."), *place_line(first["at"])]
    lines += filter(None, (first["facts"], first["advice"]))
    if hidden := first["hidden"]:
        lines += ["Its standard error was not shown. It ends with:"]
        lines += [f"| {line}" for line in hidden.splitlines()[-_HIDDEN_LINES_SHOWN:]]
    if len(alike) > 1:
        lines.append(f"{named([found['rank'] for found in alike[1:]]).capitalize()} failed in the same way.")
    lines += _followers(rest)
    cause = _cause(first["kind"], [found["rank"] for found in alike], first, lines, rest, first["advice"])
    return Finding(cause, _text(lines), _exit(first))


def _followers(failed: Sequence[Evidence]) -> list[str]:
    if not failed:
        return []
    how = "on losing touch with it" if all(found["is_consequence"] for found in failed) else "too"
    return [f"{named([found['rank'] for found in failed]).capitalize()} then failed {how}."]


def _cause(
    kind: str,
    ranks: list[int],
    culprit: Mapping[str, Any],
    lines: list[str],
    followers: Sequence[Evidence],
    advice: str | None,
) -> dict[str, Any]:
    at = culprit.get("at") or {}
    return {
        "kind": kind,
        "ranks": sorted(ranks),
        "message": lines[0],
        **{key: culprit.get(key) for key in ("host", "exit_code", "signal", "exception", "facts")},
        **{key: at.get(key) for key in ("file", "line", "function", "code")},
        "advice": advice,
        "consequent_ranks": sorted(found["rank"] for found in followers),
        "stacks": None,
    }


def _exit(found: Evidence) -> dict[str, Any]:
    """One that raised, and was stopped before it could end, would have ended with 1."""
    facts = {key: found.get(key) for key in ("rank", "local_rank", "pid", "signal")}
    return {
        **facts,
        "exit_code": found["exit_code"] or 1,
        "error": found["error"] or exception_line(found["exception"]),
    }


def _as_waiting(found: Evidence) -> Picture:
    return Picture(
        rank=found["rank"],
        host=found["host"],
        pid=found["pid"],
        state="running",
        at=None,
        frames=[["torch/distributed/", 0, ""]],
        issued=None,
        pending=None,
        steps=None,
        handling=None,
    )


def _who(found: Evidence | Picture) -> str:
    where = f"pid {found['pid']} on {found['host']}" if found["pid"] else f"on {found['host']}"
    return f"rank {found['rank']} ({where})"


def _text(lines: Sequence[str]) -> str:
    return "\n  ".join(lines)
