"""`Profile`: a whole run as tables, whatever its format was."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import polars as pl

_INT, _FLOAT, _TEXT, _FLAG = pl.Int64, pl.Float64, pl.String, pl.Boolean
_OP = {"step": _INT, "group": _TEXT, "name": _TEXT}
STEP_TIMES = (
    *("compute_us", "exposed_communication_us", "overlapped_us", "communication_us", "free_us", "stage_us"),
    *("bubble_us", "exposed_without_receive_us", "preparing_us"),
)

# The columns that a reader can give. Each table also gets `rank`.
SCHEMAS: dict[str, dict[str, Any]] = {
    "ops": {
        **_OP,
        "kind": _TEXT,
        "is_p2p": _FLAG,
        "on_cpu": _FLAG,
        "seq": _INT,
        "bytes": _INT,
        "dtype": _TEXT,
        "peer": _INT,
        "splits": pl.List(_INT),
        **dict.fromkeys(("start_us", "duration_us", "transit_us", "wait_us", "sync_us", "idle_us"), _FLOAT),
        **dict.fromkeys(("call_start_us", "call_end_us"), _FLOAT),
    },
    "transfers": {
        **_OP,
        "transport": _TEXT,
        **dict.fromkeys(("bytes", "transit_us", "large_packet_ratio", "packet_bytes"), _FLOAT),
        "packets": _INT,
        "packets_us": _FLOAT,
    },
    "links": {
        **_OP,
        "src": _INT,
        "dst": _INT,
        "transport": _TEXT,
        "bytes": _FLOAT,
        "transit_us": _FLOAT,
        "example": _TEXT,
    },
    "steps": {"step": _INT, "duration_us": _FLOAT, **dict.fromkeys(STEP_TIMES, _FLOAT)},
    "spans": {"step": _INT, "activity": _TEXT, "start_us": _FLOAT, "end_us": _FLOAT},
    "groups": {"group": _TEXT, "members": pl.List(_INT), "group_id": _TEXT, "description": _TEXT},
    "issued": {
        "group": _TEXT,
        "seq": _INT,
        "name": _TEXT,
        "bytes": _INT,
        "time_us": _FLOAT,
        "is_pending": _FLAG,
    },
}


@dataclass(frozen=True, kw_only=True)
class Profile:
    """polars tables, described in docs/analysis.md. A value that the input does not give is null."""

    format: str
    world_size: int | None
    ranks: pl.DataFrame
    ops: pl.DataFrame
    transfers: pl.DataFrame
    links: pl.DataFrame
    steps: pl.DataFrame
    spans: pl.DataFrame
    groups: pl.DataFrame
    issued: pl.DataFrame
    metadata: Mapping[str, Any] = field(default_factory=dict)
    chosen_ranks: Sequence[int] | None = None
    chosen_steps: Sequence[int] | None = None
    """What `--ranks` and `--steps` chose. The tables hold nothing else."""


def table(name: str, rank: int, columns: Mapping[str, Sequence[Any]]) -> pl.DataFrame:
    schema = SCHEMAS[name]
    if unknown := set(columns) - set(schema):
        raise ValueError(f"the table {name} has no column {min(unknown)}")
    height = max(map(len, columns.values()), default=0)
    given = [pl.Series(key, values, schema[key], strict=False) for key, values in columns.items()]
    absent = [pl.Series(key, [], schema[key]).clear(height) for key in schema if key not in columns]
    ranks = pl.Series("rank", [], _INT).clear(height).fill_null(rank)
    return pl.DataFrame([ranks, *given, *absent]).select("rank", *schema)
