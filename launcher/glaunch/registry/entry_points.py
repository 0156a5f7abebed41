"""Listing entry points without `importlib.metadata`, whose import alone would add a third to start-up."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from typing import NamedTuple


class EntryPoint(NamedTuple):
    name: str
    target: str
    """`module` or `module:attribute`."""
    distribution: str
    version: str


def entry_points(group: str) -> list[EntryPoint]:
    """What `importlib.metadata` finds on `sys.path`: of two copies of a distribution, the first counts."""
    found: list[EntryPoint] = []
    seen: set[str] = set()
    for root in sys.path:
        for distribution, version, listing in _distributions(root or os.curdir):
            distribution = distribution.lower().replace("_", "-").replace(".", "-")
            if distribution not in seen:
                seen.add(distribution)
                found += [EntryPoint(*pair, distribution, version) for pair in _section(listing, group)]
    return found


def _distributions(root: str) -> Iterator[tuple[str, str, bytes]]:
    """The name, version and `entry_points.txt` of each distribution in a folder or zip file."""
    try:
        names = os.listdir(root)
    except NotADirectoryError:
        from importlib.metadata import distributions

        for zipped in distributions(path=[root]):
            yield zipped.name, zipped.version, (zipped.read_text("entry_points.txt") or "").encode()
        return
    except OSError:
        return
    for name in sorted(names):
        if name.endswith((".dist-info", ".egg-info")):
            distribution, version, *_ = [*name.rpartition(".")[0].split("-"), ""]
            try:
                with open(f"{root}/{name}/entry_points.txt", "rb", buffering=0) as file:
                    listing = file.read()
            except OSError:
                listing = b""
            yield distribution, version, listing


def _section(listing: bytes, group: str) -> Iterator[tuple[str, str]]:
    header = f"[{group}]"
    if header.encode() not in listing:
        return
    inside = False
    for line in map(str.strip, listing.decode("utf-8", "replace").splitlines()):
        if line.startswith("["):
            inside = line == header
        elif inside and "=" in line and not line.startswith(("#", ";")):
            name, _, target = line.partition("=")
            yield name.strip(), target.partition("[")[0].replace(" ", "")
