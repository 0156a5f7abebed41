"""Flight Recorder's JSON dumps: the collectives that a rank has issued."""

from collections.abc import Iterable, Sequence
from typing import Any

import msgspec

import glaunch
from glaunch_plugins.profiles.files import as_columns, head_holds, read_json
from glaunch_plugins.profiles.vocabulary import byte_count, kind_of, whole_numbers

_DEFAULT_GROUP = "0"


class _Entry(msgspec.Struct):
    process_group: list[str]
    collective_seq_id: int
    profiling_name: str = ""
    is_p2p: bool = False
    retired: bool = True
    state: str = ""
    time_created_ns: int = 0
    input_sizes: list[list[int]] = []
    input_dtypes: list[str] = []


class _Dump(msgspec.Struct):
    entries: list[_Entry] = []
    pg_config: dict[str, dict[str, Any]] = {}
    # torch writes none of these three; `--profile` adds them.
    rank: int | None = None
    world_size: int | None = None
    running: bool = False


class FlightRecorderReader(glaunch.ProfileReader):
    name = "flight-recorder"
    looks_for = "Flight Recorder dumps as JSON, with the rank in their names"

    def find(self, files: Sequence[str]) -> Iterable[Sequence[str]]:
        marks = (b'"collective_seq_id"', b'"pg_status"', b'"pg_config"')
        return [[path] for path in files if head_holds(path, marks)]

    def read(self, paths: Sequence[str], size_limit: int) -> glaunch.Recording:
        dump = read_json(paths[0], size_limit, _Dump)
        entries = [entry for entry in dump.entries if not entry.is_p2p and entry.process_group]
        descriptions = {entry.process_group[0]: entry.process_group[-1] for entry in entries}
        members = {name: whole_numbers(group.get("ranks")) for name, group in dump.pg_config.items()}
        # gloo describes one group and leaves out its name. That is the world only if it is the rank's only one.
        if (nameless := members.pop("", None)) and set(descriptions) <= {_DEFAULT_GROUP}:
            members[_DEFAULT_GROUP] = nameless
        issued = [
            (
                *(entry.process_group[0], entry.collective_seq_id, kind_of(entry.profiling_name)),
                byte_count(entry.input_sizes, entry.input_dtypes[0]) if entry.input_dtypes else None,
                entry.time_created_ns / 1000,
                not (dump.running or entry.retired or entry.state == "completed"),
            )
            for entry in entries
        ]
        groups = [(name, members.get(name), descriptions.get(name)) for name in {*members, *descriptions}]
        return glaunch.Recording(
            rank=dump.rank,
            world_size=dump.world_size or len(members.get(_DEFAULT_GROUP) or ()) or None,
            began=max((entry.time_created_ns / 1e9 for entry in entries), default=None),
            is_supplement=True,
            tables={
                "issued": as_columns("group seq name bytes time_us is_pending", issued),
                "groups": as_columns("group members description", groups),
            },
        )
