"""`cluster_analysis.db`, with msprof-analyze's tables, columns and units: ms, MB and GB/s."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from urllib.parse import quote

import adbc_driver_sqlite
import polars as pl
import polars.selectors as cs
from adbc_driver_manager import AdbcConnection, AdbcStatement, Error
from polars import col, lit

from glaunch.analysis.profile import STEP_TIMES
from glaunch.analysis.runner import Analysis

DatabaseError = Error
TOTAL = "Total Op Info"
STEP = pl.format("step{}", col("step").cast(pl.String).fill_null(""))
_STEP_COLUMNS = (
    *("computing", "communication_not_overlapped", "overlapped", "communication", "free", "stage", "bubble"),
    *("communication_not_overlapped_and_exclude_receive", "preparing"),
)
_STATISTICS = ("Mean", "Std", "Min", "Q1", "Median", "Q3", "Max", "Sum")
_TYPES: dict[type, str] = {pl.Int64: "INTEGER", pl.Float64: "REAL", pl.String: "TEXT"}
_ROWS_AT_ONCE = 50_000


def ms(name: str) -> pl.Expr:
    return col(name) / 1e3


def mb(name: str) -> pl.Expr:
    return col(name) / 1e6


def rounded(name: str) -> pl.Expr:
    """Four decimals, and 0 where there was nothing to divide by."""
    return col(name).fill_null(0).round(4)


def rank_tuple(name: str, separator: str) -> pl.Expr:
    return pl.format("({})", col(name).cast(pl.List(pl.String)).list.join(separator))


def step_columns(index: str, titles: Sequence[str]) -> list[pl.Expr]:
    """A step row's rank or stage, and its times, under the titles of one format."""
    who = pl.coalesce(col("rank").cast(pl.String), rank_tuple("stage_ranks", ", "))
    return [
        who.alias(index),
        *(col(ours).alias(theirs) for ours, theirs in zip(STEP_TIMES, titles, strict=True)),
    ]


def with_totals(tables: Mapping[str, pl.DataFrame], name: str) -> pl.DataFrame:
    return pl.concat(
        [tables[name], tables[f"{name}_sum"].with_columns(name=lit(TOTAL))], how="diagonal_relaxed"
    )


def write(analysis: Analysis, folder: str, *, with_basics: bool) -> None:
    """The basics are the tables that have text files of their own."""
    basics = chain(_communication(analysis.tables), _cluster(analysis.tables), _slow(analysis))
    ready = [(name, frame) for name, frame in analysis.tables.items() if name[0].isupper()]
    if not (ready or with_basics):
        return
    address = f"file:{quote(os.fsencode(os.path.abspath(folder)))}/cluster_analysis.db"
    with adbc_driver_sqlite.connect(address) as file, AdbcConnection(file) as database:
        # The folder is renamed into place only when complete, so the file needs no journal.
        _execute(database, "PRAGMA journal_mode = OFF")
        _execute(database, "PRAGMA synchronous = OFF")
        for name, frame in chain(basics if with_basics else (), ready):
            if not frame.is_empty():
                _insert(database, name, frame)


def _execute(database: AdbcConnection, query: str) -> None:
    with AdbcStatement(database) as statement:
        statement.set_sql_query(query)
        statement.execute_update()


def _insert(database: AdbcConnection, name: str, frame: pl.DataFrame) -> None:
    """A table may come in several parts."""
    frame = frame.with_columns(cs.list().cast(pl.List(pl.String)).list.join(" "))
    whole = cs.integer() | cs.boolean()
    frame = frame.cast({whole: pl.Int64, cs.float(): pl.Float64, ~(whole | cs.float()): pl.String})
    columns = ", ".join(f"{_quoted(column)} {_TYPES[type(dtype)]}" for column, dtype in frame.schema.items())
    _execute(database, f"CREATE TABLE IF NOT EXISTS {name} ({columns})")
    with AdbcStatement(database) as statement:
        statement.set_sql_query(f"INSERT INTO {name} VALUES ({','.join('?' * frame.width)})")
        statement.bind_stream(frame.__arrow_c_stream__())
        _execute(database, "BEGIN")
        statement.execute_update()
        _execute(database, "COMMIT")


def _quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def _communication(tables: Mapping[str, pl.DataFrame]) -> Iterator[tuple[str, pl.DataFrame]]:
    op = {"step": STEP, "rank_id": col("rank"), "hccl_op_name": col("name"), "group_name": col("group")}

    def slices(name: str) -> Iterable[pl.DataFrame]:
        return with_totals(tables, name).iter_slices(_ROWS_AT_ONCE) if name in tables else ()

    for some in slices("communication_time"):
        yield (
            "ClusterCommunicationTime",
            some.select(
                **op,
                start_timestamp=col("start_us").fill_null(0),
                elapsed_time=ms("duration_us"),
                transit_time=ms("transit_us"),
                wait_time=ms("wait_us"),
                synchronization_time=ms("sync_us"),
                idle_time=ms("idle_us"),
                synchronization_time_ratio=rounded("sync_ratio"),
                wait_time_ratio=rounded("wait_ratio"),
            ),
        )
    for some in slices("bandwidth"):
        yield (
            "ClusterCommunicationBandwidth",
            some.select(
                **op,
                band_type=col("transport"),
                transit_size=mb("bytes"),
                transit_time=ms("transit_us"),
                bandwidth=rounded("gb_per_s"),
                large_packet_ratio=col("large_packet_ratio").fill_null(0),
                package_size=mb("packet_bytes").fill_null(0),
                count=col("packets").fill_null(0),
                total_duration=ms("packets_us").fill_null(0),
            ),
        )
    if "matrix" in tables:
        yield (
            "ClusterCommunicationMatrix",
            with_totals(tables, "matrix")
            .filter(col("basis") != "model")
            .select(
                step=STEP,
                hccl_op_name=col("name"),
                group_name=col("group"),
                src_rank=col("src"),
                dst_rank=col("dst"),
                transport_type=col("transport"),
                op_name=col("example").fill_null(""),
                transit_size=mb("bytes"),
                transit_time=ms("transit_us"),
                bandwidth=pl.when(col("transit_us").is_not_null()).then(col("gb_per_s").fill_null(0)),
            ),
        )


def _cluster(tables: Mapping[str, pl.DataFrame]) -> Iterator[tuple[str, pl.DataFrame]]:
    if "groups" in tables:
        yield (
            "CommunicationGroupMapping",
            tables["groups"].select(
                "type",
                rank_set=rank_tuple("members", ","),
                group_name="group",
                group_id="group_id",
                pg_name="description",
            ),
        )
    if "step_time" in tables:
        yield (
            "ClusterStepTraceTime",
            tables["step_time"].select(
                col("step").cast(pl.String),
                "type",
                *step_columns("index", _STEP_COLUMNS),
                *(f"{axis}_index" for axis in ("dp", "pp", "tp")),
            ),
        )
    if "hosts" in tables:
        hosts = tables["hosts"].drop_nulls("host").with_columns(hostUid=pl.coalesce("host_uid", "host"))
        yield "HostInfo", hosts.select("hostUid", hostName="host").unique(maintain_order=True)
        yield (
            "RankDeviceMap",
            hosts.select(rankId="rank", deviceId="device", hostUid="hostUid", profilePath="path"),
        )
    if "base_info" in tables:
        yield "ClusterBaseInfo", tables["base_info"]


def _slow(analysis: Analysis) -> Iterator[tuple[str, pl.DataFrame]]:
    tables = analysis.tables
    names = analysis.profile.groups.select("group", GroupName=pl.coalesce("group_id", "group"))
    statistics = {
        "Count": col("count"),
        **{f"{name}Ns": col(f"{name.lower()}_us") * 1e3 for name in _STATISTICS},
    }
    if "slow_rank" in tables:
        yield "SlowRank", tables["slow_rank"].select(rankId="rank", slowAffectCount="late_ops")
        yield (
            "SlowOpStats",
            tables["late_arrivals"]
            .join(names, on="group", how="left")
            .select(
                SlowRank=col("rank").cast(pl.String),
                OpName="name",
                GroupName="GroupName",
                Timestamp=col("start_us").round().cast(pl.Int64, strict=False) * 1000,
                **statistics,
            ),
        )
    if "uneven_transfers" in tables:
        yield (
            "SlowLinkSum",
            tables["uneven_transfers"].select(
                opTypeRelatedRanksDataSize=pl.format("{}{}_{}", "op_type", "size", "bytes"),
                **statistics,
                offsetRatio="deviations",
                maxRank=lit(None, pl.Int64),
                minRank=lit(None, pl.Int64),
            ),
        )
        yield (
            "SlowLinkOps",
            tables["uneven_transfer_ops"]
            .join(names, on="group", how="left")
            .select(
                rankId="rank",
                groupName="GroupName",
                communicationTime=(col("duration_us") * 1e3).round().cast(pl.Int64, strict=False),
                opName="name",
                opType="op_type",
                dataType="dtype",
                dataSize="bytes",
                transmitTime=(col("transfer_us") * 1e3).round().cast(pl.Int64, strict=False),
                relatedRanks="size",
            ),
        )
