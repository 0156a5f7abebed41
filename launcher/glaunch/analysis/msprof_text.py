"""The files that msprof-analyze writes for text input, with its names, keys and units."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import polars as pl
from polars import col

from glaunch.analysis.msprof_db import STEP, mb, ms, rounded, step_columns, with_totals
from glaunch.analysis.runner import Analysis

_STEP_COLUMNS = (
    *("Computing", "Communication(Not Overlapped)", "Overlapped", "Communication", "Free", "Stage", "Bubble"),
    *("Communication(Not Overlapped and Exclude Receive)", "Preparing"),
)
_TRANSPORTS = ("RDMA", "HCCS", "PCIE", "SDMA", "SIO")
_IDLE = '{"Transit Size(MB)":0,"Transit Time(ms)":0,"Bandwidth(GB/s)":0,"Large Packet Ratio":0,"Size Distribution":{}}'
_OP = ("group", "step", "name", "rank")
_ROWS_AT_ONCE = 20_000


def write(analysis: Analysis, folder: str) -> None:
    tables = analysis.tables
    keys = {
        group: str(tuple(members))
        for group, members in analysis.profile.groups.select("group", "members").iter_rows()
    }
    if "groups" in tables:
        with open(os.path.join(folder, "communication_group.json"), "w") as file:
            json.dump(_groups(tables["groups"]), file)
    if "step_time" in tables:
        _steps(tables["step_time"]).write_csv(
            os.path.join(folder, "cluster_step_trace_time.csv"), null_value="NA"
        )
    if "communication_time" in tables:
        _write_nested(os.path.join(folder, "cluster_communication.json"), _op_entries(tables, keys))
    if "matrix" in tables:
        _write_nested(os.path.join(folder, "cluster_communication_matrix.json"), _link_entries(tables, keys))


def _groups(groups: pl.DataFrame) -> dict[str, Any]:
    rows = groups.select(
        "type", rank_set="members", group_name="group", group_id="group_id", pg_name="description"
    )
    by_type = {kind: rows.filter(col("type") == kind)["rank_set"].to_list() for kind in ("collective", "p2p")}
    return {**by_type, "comm_group_parallel_info": rows.fill_null("").to_dicts()}


def _steps(steps: pl.DataFrame) -> pl.DataFrame:
    indices = [col(f"{axis}_index").alias(f"{axis.upper()} Index") for axis in ("dp", "pp", "tp")]
    return steps.select(
        col("step").alias("Step"),
        col("type").alias("Type"),
        *step_columns("Index", _STEP_COLUMNS),
        *(indices if steps["dp_index"].is_not_null().any() else ()),
    )


def _object(fields: Mapping[str, pl.Expr]) -> pl.Expr:
    return pl.struct(value.alias(key) for key, value in fields.items()).struct.json_encode()


def _members(numbers: Mapping[str, pl.Expr]) -> pl.Expr:
    """Numbers as the inside of a JSON object, to which more members can be added."""
    template = ",".join(f'"{key}":{{}}' for key in numbers)
    return pl.format(template, *(value.cast(pl.String).fill_null("null") for value in numbers.values()))


def _nested(frame: pl.DataFrame, keys: Mapping[str, str], *order: str) -> pl.DataFrame:
    """In the file's order, and with the `opening` of each row: the text between the last entry and its own."""
    op = (
        _object({"": pl.format("{}@{}", "name", col("group").fill_null(""))})
        .str.slice(len('{"":'))
        .str.head(-1)
    )
    heads = frame.select("group", "step", "name").unique()
    heads = heads.with_columns(
        ranks=col("group").replace_strict(keys, default="()", return_dtype=pl.String), step_key=STEP, op=op
    ).sort("ranks", "step_key", "op")
    in_op = pl.concat_str("op", pl.lit(":{"))
    in_step = pl.concat_str(pl.lit('"'), "step_key", pl.lit('":{'), in_op)
    in_ranks = pl.concat_str(pl.lit('"'), "ranks", pl.lit('":{'), in_step)
    opening = (
        pl.when(pl.int_range(pl.len()) == 0).then(pl.lit("{") + in_ranks)
        .when(col("ranks") != col("ranks").shift()).then(pl.lit("}}},") + in_ranks)
        .when(col("step_key") != col("step_key").shift()).then(pl.lit("}},") + in_step)
        .otherwise(pl.lit("},") + in_op)
    )  # fmt: skip
    heads = heads.select("group", "step", "name", opening=opening).with_row_index("head")
    rows = frame.join(heads, on=["group", "step", "name"], nulls_equal=True).sort("head", *order)
    return rows.with_columns(
        opening=pl.when(col("head").is_first_distinct()).then("opening").otherwise(pl.lit(","))
    )


def _op_entries(tables: Mapping[str, pl.DataFrame], keys: Mapping[str, str]) -> Iterator[pl.DataFrame]:
    ops = _nested(with_totals(tables, "communication_time"), keys, "rank")
    transfers = with_totals(tables, "bandwidth")
    transports = dict.fromkeys((*_TRANSPORTS, *transfers["transport"].drop_nulls().unique()))
    times = {
        "Elapse Time(ms)": ms("duration_us"),
        "Transit Time(ms)": ms("transit_us"),
        "Wait Time(ms)": ms("wait_us"),
        "Synchronization Time(ms)": ms("sync_us"),
        "Idle Time(ms)": ms("idle_us"),
        "Wait Time Ratio": rounded("wait_ratio"),
        "Synchronization Time Ratio": rounded("sync_ratio"),
    }
    start = pl.format('"Start Timestamp(us)":{},', "start_us").fill_null("")
    time_info = pl.concat_str(pl.lit("{"), start, _members(times), pl.lit("}"))
    # A slice at a time, so that the text of the whole file is never in memory.
    for some in ops.iter_slices(_ROWS_AT_ONCE):
        relevant = (
            col(key).is_in(some[key].unique().to_list(), nulls_equal=True)
            for key in ("group", "step", "name")
        )
        described = _transport_entries(transfers.filter(*relevant))
        pieces: list[pl.Expr] = []
        for index, transport in enumerate(transports):
            own = described.filter(col("transport") == transport).select(
                *_OP, col("entry").alias(f"entry{index}")
            )
            some = some.join(own, on=_OP, how="left", nulls_equal=True, maintain_order="left")
            pieces += [
                pl.lit(f"{',' if index else ''}{json.dumps(transport)}:"),
                col(f"entry{index}").fill_null(_IDLE),
            ]
        entry = pl.concat_str(
            pl.lit('"'), col("rank"), pl.lit('":{"Communication Time Info":'), time_info,
            pl.lit(',"Communication Bandwidth Info":{'), *pieces, pl.lit("}}"),
        )  # fmt: skip
        yield some.select("opening", entry=entry)


def _transport_entries(transfers: pl.DataFrame) -> pl.DataFrame:
    # A size is a key, so it must be spelt as Python spells it.
    spellings = {size: repr(round(size / 1e6, 9)) for size in transfers["packet_bytes"].drop_nulls().unique()}
    spelt = col("packet_bytes").replace_strict(spellings, default=None, return_dtype=pl.String)
    packet = pl.format('"{}":[{},{}]', spelt, "packets", ms("packets_us"))
    # The rows of one operation and transport are adjacent, and a run's number is a far cheaper key than they are.
    keys = (*_OP, "transport")
    numbered = transfers.with_columns(
        run=pl.any_horizontal(col(keys).ne_missing(col(keys).shift())).cum_sum()
    )
    packets = numbered.drop_nulls("packets").select("run", packet=packet)
    several = col("run").is_duplicated()
    packets = pl.concat(
        [packets.filter(~several), packets.filter(several).group_by("run").agg(col("packet").str.join(","))]
    )
    numbers = {
        "Transit Size(MB)": mb("bytes"),
        "Transit Time(ms)": ms("transit_us"),
        "Bandwidth(GB/s)": rounded("gb_per_s"),
        "Large Packet Ratio": col("large_packet_ratio").fill_null(0),
    }
    distribution = (pl.lit(',"Size Distribution":{'), col("packet").fill_null(""), pl.lit("}}"))
    firsts = numbered.filter(col("run").is_first_distinct()).join(packets, on="run", how="left")
    return firsts.select(*keys, entry=pl.concat_str(pl.lit("{"), _members(numbers), *distribution))


def _link_entries(tables: Mapping[str, pl.DataFrame], keys: Mapping[str, str]) -> Iterator[pl.DataFrame]:
    links = _nested(with_totals(tables, "matrix").drop_nulls(["src", "dst"]), keys, "src", "dst")
    link = {
        "Transport Type": col("transport"),
        "Transit Time(ms)": ms("transit_us"),
        "Transit Size(MB)": mb("bytes"),
        "Op Name": col("example").fill_null(""),
        "Bandwidth(GB/s)": rounded("gb_per_s"),
    }
    yield links.select("opening", entry=pl.format('"{}-{}":{}', "src", "dst", _object(link)))


def _write_nested(path: str, slices: Iterable[pl.DataFrame]) -> None:
    """The rows' `opening` and `entry`, as three levels of JSON objects."""
    with open(path, "wb") as file:
        for some in slices:
            some.write_csv(file, include_header=False, quote_style="never", separator=" ", line_terminator="")
        file.write(b"}}}}" if file.tell() else b"{}")
