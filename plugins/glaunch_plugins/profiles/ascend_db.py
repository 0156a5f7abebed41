"""Ascend's databases: `analysis.db`, and `ascend_pytorch_profiler_<rank>.db` for hosts, groups and sizes."""

import json
import os
import sqlite3
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from typing import NamedTuple
from urllib.parse import quote

import glaunch
from glaunch_plugins.profiles.ascend import STEP_COLUMNS, Columns, RankFolder, rank_folders
from glaunch_plugins.profiles.ascend_events import read_events
from glaunch_plugins.profiles.files import as_columns, shared_texts
from glaunch_plugins.profiles.vocabulary import EVENTS, P2P, element_size, kind_of

_STEP = "CAST(NULLIF(REPLACE(step, 'step', ''), '') AS INTEGER)"
_OP = f"{_STEP}, CAST(group_name AS TEXT), hccl_op_name"
_NO_TOTALS = "WHERE hccl_op_name NOT LIKE 'Total%'"
_STEP_TIMES = (
    *("computing", "communication_not_overlapped", "overlapped", "communication", "free", "stage", "bubble"),
    *("communication_not_overlapped_and_exclude_receive", "preparing"),
)
_QUERIES = {
    ("ops", "CommAnalyzerTime"): (
        "step group name start_us duration_us transit_us wait_us sync_us idle_us",
        f"{_OP}, start_timestamp * 1.0, elapse_time * 1e3, transit_time * 1e3, wait_time * 1e3, "
        "synchronization_time * 1e3, idle_time * 1e3",
    ),
    ("transfers", "CommAnalyzerBandwidth"): (
        "step group name transport bytes transit_us large_packet_ratio packet_bytes packets packets_us",
        f"{_OP}, transport_type, transit_size * 1e6, transit_time * 1e3, large_packet_ratio * 1.0, "
        "NULLIF(package_size, 0) * 1e6, NULLIF(CAST(count AS INTEGER), 0), NULLIF(total_duration, 0) * 1e3",
    ),
    ("links", "CommAnalyzerMatrix"): (
        "step group name src dst transport bytes transit_us example",
        f"{_OP}, CAST(src_rank AS INTEGER), CAST(dst_rank AS INTEGER), transport_type, transit_size * 1e6, "
        "transit_time * 1e3, NULLIF(op_name, '')",
    ),
}
_SIZES = """
    SELECT name.value, op.count, type.name FROM COMMUNICATION_OP op
    JOIN STRING_IDS name ON name.id = op.opName JOIN ENUM_HCCL_DATA_TYPE type ON type.id = op.dataType
"""
_GROUP_NAMES = "SELECT value FROM STRING_IDS WHERE id IN (SELECT groupName FROM COMMUNICATION_OP)"
_PEERS = """
    SELECT name.value, MAX(dstRank) FROM COMMUNICATION_TASK_INFO task JOIN STRING_IDS name ON name.id = task.name
    WHERE dstRank != srcRank AND dstRank < 4294967295 GROUP BY task.name
"""


class _Details(NamedTuple):
    ops: dict[str, tuple[int | None, str | None, int | None]]
    """By name: bytes, element type and peer."""
    steps: dict[int, tuple[float, float]]
    """Start and duration."""


class AscendDbReader(glaunch.ProfileReader):
    name = "ascend-db"
    looks_for = "ASCEND_PROFILER_OUTPUT/analysis.db"

    def find(self, files: Sequence[str]) -> Iterable[Sequence[str]]:
        return rank_folders(files, lambda name: name == "analysis.db")

    def read(self, paths: Sequence[str], size_limit: int) -> glaunch.Recording:
        return self.read_needed(paths, size_limit, {"transfers", *EVENTS})

    def read_needed(
        self, paths: Sequence[str], size_limit: int, needed: Collection[str]
    ) -> glaunch.Recording:
        rank, details = RankFolder(paths, size_limit), _Details({}, {})
        for name, path in rank.files.items():
            if name.startswith("ascend_pytorch_profiler") and name.endswith(".db"):
                with rank.part(path), _opened(path) as (database, tables):
                    details = _read_profiler_database(database, tables, rank)
                    if not EVENTS.isdisjoint(needed):
                        _check_size(path, size_limit)
                        rank.tables |= read_events(database, tables, rank.facts.get("origin_ns", 0))
        with rank.part(path := rank.files["analysis.db"]), _opened(path) as (database, tables):
            _check_size(path, size_limit)
            for (ours, theirs), (names, selected) in _QUERIES.items():
                if theirs in tables and (ours != "transfers" or ours in needed):
                    rank.tables[ours] = _with_shared_texts(
                        as_columns(names, database.execute(f"SELECT {selected} FROM {theirs} {_NO_TOTALS}"))
                    )
            if "StepTraceTime" in tables:
                rank.tables["steps"] = steps = dict(_steps(database))
                times = (details.steps.get(step, (None, None)) for step in steps.get("step", ()))
                steps |= as_columns("start_us duration_us", times)
        if ops := rank.tables.get("ops"):
            kinds = [kind_of(str(name).partition("__")[0]) for name in ops["name"]]
            described = as_columns(
                "bytes dtype peer", (details.ops.get(name, (None,) * 3) for name in ops["name"])
            )
            rank.tables["ops"] = {
                **ops,
                **described,
                "kind": kinds,
                "is_p2p": [kind in P2P for kind in kinds],
            }
        return rank.recording()


def _check_size(path: str, limit: int) -> None:
    if os.path.getsize(path) > limit:
        raise ValueError(f"it is more than {limit >> 20} MB; --force reads it all the same")


@contextmanager
def _opened(path: str) -> Iterator[tuple[sqlite3.Connection, set[str]]]:
    """`immutable` keeps SQLite from making journal files beside it. Views, which could run for ever, are ignored."""
    address = f"file:{quote(os.fsencode(os.path.abspath(path)))}?mode=ro&immutable=1"
    with closing(sqlite3.connect(address, uri=True)) as database:
        yield (
            database,
            {name for (name,) in database.execute("SELECT name FROM sqlite_master WHERE type = 'table'")},
        )


def _with_shared_texts(columns: Columns) -> Columns:
    return {
        name: shared_texts(own) if name in ("group", "transport") else own for name, own in columns.items()
    }


def _steps(database: sqlite3.Connection) -> Columns:
    present = {row[1] for row in database.execute("PRAGMA table_info(StepTraceTime)")}
    selected = ", ".join(f"{name} * 1.0" if name in present else "NULL" for name in _STEP_TIMES)
    return as_columns(STEP_COLUMNS, database.execute(f"SELECT {_STEP}, {selected} FROM StepTraceTime"))


def _read_profiler_database(database: sqlite3.Connection, tables: set[str], rank: RankFolder) -> _Details:
    """Also adds to `rank`."""
    details = _Details({}, {})
    if clock := next((name for name in ("STEP_TIME", "TASK", "CANN_API") if name in tables), None):
        # A float cannot hold nanoseconds since 1970.
        first = database.execute(f"SELECT MIN(startNs) FROM {clock}").fetchone()[0] or 0
        rank.facts["origin_ns"] = origin = int(first) // 10**9 * 10**9
    if "STEP_TIME" in tables:
        query = "SELECT id, (startNs - ?) / 1e3, (endNs - startNs) / 1e3 FROM STEP_TIME"
        details.steps.update(
            (step, (start, length)) for step, start, length in database.execute(query, [origin])
        )
    if "AICORE_FREQ" in tables:
        rank.tables["clocks"] = as_columns("mhz", database.execute("SELECT DISTINCT freq FROM AICORE_FREQ"))
    if "HOST_INFO" in tables:
        for uid, host in database.execute("SELECT hostUid, hostName FROM HOST_INFO LIMIT 1"):
            rank.facts.update(host=str(host), host_uid=str(uid))
    if "RANK_DEVICE_MAP" in tables:
        for (device,) in database.execute("SELECT CAST(deviceId AS INTEGER) FROM RANK_DEVICE_MAP LIMIT 1"):
            rank.facts.update(device=device)
    if "META_DATA" in tables:
        wanted = "SELECT name, value FROM META_DATA WHERE name IN ('parallel_group_info', 'distributed_args')"
        rank.metadata.update((name, json.loads(value)) for name, value in database.execute(wanted))
    if not {"COMMUNICATION_OP", "STRING_IDS", "ENUM_HCCL_DATA_TYPE"} <= tables:
        return details
    rank.long_names += [name for (name,) in database.execute(_GROUP_NAMES)]
    peers = dict(database.execute(_PEERS)) if "COMMUNICATION_TASK_INFO" in tables else {}
    for name, count, dtype in database.execute(_SIZES):
        size = count * width if count and (width := element_size(dtype)) else None
        details.ops[name] = size, dtype, peers.get(name) if kind_of(name.partition("__")[0]) in P2P else None
    return details
