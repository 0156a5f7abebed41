"""Printing what a launch would do."""

import json
import shlex
from collections.abc import Mapping
from typing import Any

from glaunch.cli.printing import print_json, print_table, printable
from glaunch.messages import counted


def print_dry_run(document: Mapping[str, Any], *, as_json: bool) -> None:
    if as_json:
        print_json(document)
        return
    if workers := document["workers"]:
        here = counted(len(workers), "worker")
        print(
            f"{document['provider']}: {here} on node {workers[0]['node_rank']}, world size {document['world_size']}"
        )
        _print_workers(workers)
    if "request" in document:
        print(
            f"{document['provider']} would request:\n{json.dumps(document['request'], indent=2, default=str)}"
        )


def _print_workers(workers: list[dict[str, Any]]) -> None:
    first = workers[0]
    one_command = all(worker["argv"] == first["argv"] for worker in workers)
    shared = {k: v for k, v in first["env"].items() if all(worker["env"].get(k) == v for worker in workers)}
    if one_command:
        print(f"\nCommand\n  {printable(shlex.join(first['argv']))}")
    print("\nVariables")
    for name in sorted(shared):
        print(f"  {printable(name)}={printable(shlex.quote(shared[name]))}")
    if len(workers) == 1:
        return
    rows = []
    for worker in workers:
        # The error file's long path differs only in the local rank.
        own = {k: v for k, v in worker["env"].items() if k not in shared and k != "TORCHELASTIC_ERROR_FILE"}
        words = [f"{name}={shlex.quote(value)}" for name, value in own.items()]
        rows.append((worker["rank"], " ".join(words + ([] if one_command else [shlex.join(worker["argv"])]))))
    print()
    print_table(("RANK", "ITS OWN"), rows)
