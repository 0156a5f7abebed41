"""The named events in `ascend_pytorch_profiler_<rank>.db`. The joins are SQLite's work."""

import sqlite3
from collections.abc import Iterator, Sequence
from typing import Any

from glaunch_plugins.profiles.ascend import Columns
from glaunch_plugins.profiles.files import as_columns

_HOST = "kind name thread start_us duration_us correlation shapes domain"
_DEVICE = "kind name stream start_us duration_us correlation shapes op_type task_type"
_OPERATOR, _MARK = 50001, 3
_LOW_32_BITS = 0xFFFFFFFF


def _text(column: str) -> str:
    return f"(SELECT value FROM STRING_IDS WHERE id = {column})"


def _times(row: str) -> str:
    """PYTORCH_API stores them as text."""
    begin, end = (f"CAST({row}.{name} AS INTEGER)" for name in ("startNs", "endNs"))
    return f"({begin} - :origin) / 1e3, ({end} - {begin}) / 1e3"


_THREAD = f"globalTid & {_LOW_32_BITS}"
_HOST_QUERIES = {
    "PYTORCH_API": f"""
        SELECT CASE WHEN s.value LIKE 'ProfilerStep#%' THEN 'step'
            WHEN s.value NOT LIKE '%::%' AND s.value GLOB '*[#. ]*' THEN 'annotation' ELSE 'operator' END,
        s.value, {_THREAD}, {_times("a")}, NULL, {_text("a.inputShapes")}, NULL
        FROM PYTORCH_API a JOIN STRING_IDS s ON s.id = a.name WHERE a.type = {_OPERATOR}""",
    "CANN_API": f"""
        SELECT 'runtime', {_text("a.name")}, {_THREAD}, {_times("a")}, connectionId, NULL, NULL FROM CANN_API a""",
    "GC_RECORD": f"SELECT 'annotation', 'Python GC', {_THREAD}, {_times('a')}, NULL, NULL, NULL FROM GC_RECORD a",
}
_MARKS = f"""
    SELECT eventType, {_text("message")}, {_THREAD}, {_times("a")}, connectionId, {_text("domainId")}
    FROM MSTX_EVENTS a WHERE eventType != 0 ORDER BY startNs"""
_DEVICE_QUERIES = {
    ("TASK", "COMPUTE_TASK_INFO"): f"""
        SELECT CASE WHEN c.name IS NOT NULL THEN 'compute' WHEN s.value LIKE 'MEMCPY%' THEN 'copy' ELSE 'other' END,
        COALESCE({_text("c.name")}, s.value), streamId, {_times("t")}, connectionId,
        {_text("c.inputShapes")}, {_text("c.opType")}, COALESCE({_text("c.taskType")}, s.value)
        FROM TASK t LEFT JOIN COMPUTE_TASK_INFO c USING (globalTaskId) LEFT JOIN STRING_IDS s ON s.id = t.taskType""",
    ("COMMUNICATION_OP",): f"""
        SELECT 'communication', {_text("opName")}, -1, {_times("o")}, connectionId, NULL, {_text("opType")},
        'COMMUNICATION' FROM COMMUNICATION_OP o""",
}
_OPERATORS = f"""
    SELECT c.connectionId, {_text("a.name")}, {_times("a")}
    FROM PYTORCH_API a JOIN CONNECTION_IDS c ON c.id = a.connectionId"""


def read_events(database: sqlite3.Connection, tables: set[str], origin_ns: int) -> dict[str, Columns]:
    def rows(query: str, *needed: str) -> list[Any]:
        has_all = tables.issuperset((*needed, "STRING_IDS"))
        return database.execute(query, {"origin": origin_ns}).fetchall() if has_all else []

    host = [row for table, query in _HOST_QUERIES.items() for row in rows(query, table)]
    host += _ranges(rows(_MARKS, "MSTX_EVENTS"))
    device = as_columns(
        _DEVICE, (row for needed, query in _DEVICE_QUERIES.items() for row in rows(query, *needed))
    )
    # CANN launches from a thread of its own, so an operator is not around its launch.
    operators = {
        link: (name, start, start + duration)
        for link, name, start, duration in rows(_OPERATORS, "PYTORCH_API", "CONNECTION_IDS")
    }
    found = (operators.get(link, (None, None, None)) for link in device.get("correlation", ()))
    device |= as_columns("operator operator_start_us operator_end_us", found)
    return {"host_events": as_columns(_HOST, host), "device_events": device}


def _ranges(marks: Sequence[Any]) -> Iterator[tuple[Any, ...]]:
    """Two marks, `NAME_start` and `NAME_stop`, also make one."""
    begun: dict[tuple[str, int], list[float]] = {}
    for event_type, message, thread, start, duration, link, domain in marks:
        kind, name = "module" if domain == "Module" else "annotation", message or ""
        if event_type != _MARK:
            yield kind, name, thread, start, duration, link, None, domain or "default"
        elif name.endswith("_start"):
            begun.setdefault((name.removesuffix("_start"), thread), []).append(start)
        elif starts := begun.get((name.removesuffix("_stop"), thread)):
            began = starts.pop()
            yield (
                kind,
                name.removesuffix("_stop"),
                thread,
                began,
                start - began,
                None,
                None,
                domain or "default",
            )
