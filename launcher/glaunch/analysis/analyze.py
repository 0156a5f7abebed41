"""The whole way from a path to an analysis."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from glaunch.analysis.api import Finding, ProfileReader, Recipe, Recording
from glaunch.analysis.reading import Skipped, Unit, find_units, reading
from glaunch.analysis.selection import Part, one_run, rank_of
from glaunch.errors import UsageError
from glaunch.host.cpu_lists import format_cpu_list
from glaunch.registry.registry import Registry

if TYPE_CHECKING:
    from glaunch.analysis.runner import Analysis, Recipes

Progress = Callable[[str, int], Callable[[], None]]
"""Begins a stage of so many items, and gives what to call after each."""


def all_recipes(registry: Registry) -> Recipes:
    return {recipe.name: (recipe, owner) for recipe, owner in registry.all_named("analysis_recipe", Recipe)}


def analyze(
    root: str,
    registry: Registry,
    *,
    files: Sequence[str] | None,
    modes: Sequence[str],
    ranks: Sequence[int] | None,
    steps: Sequence[int] | None,
    size_limit: int,
    progress: Progress,
    measured: Mapping[str, Any] | None = None,
) -> Analysis:
    """Without `files`, all under `root` are looked at. `measured` is of a run, as for `with_measurements`."""
    # polars' allocator otherwise keeps what it has freed, which adds a fifth to the peak.
    os.environ.setdefault("_RJEM_MALLOC_CONF", "dirty_decay_ms:0,muzzy_decay_ms:0,thp:never")
    skipped: Skipped = []
    readers = registry.all_named("profile_reader", ProfileReader)
    units = [] if files == [] else find_units(root, files, readers, skipped)
    with reading(units, size_limit) as recordings:
        # polars is imported only now: a process that has loaded it must not fork, and the readers are at work.
        from glaunch.analysis.assembly import assemble
        from glaunch.analysis.measured import with_measurements
        from glaunch.analysis.runner import in_order, run_recipes

        recipes = all_recipes(registry)
        names = in_order(recipes, modes)
        parts = one_run(_parts(units, recordings, skipped, progress("reading", len(units))), skipped)
    base = root if os.path.isdir(root) else os.path.dirname(root)
    skipped[:] = [(os.path.relpath(path, base), why) for path, why in skipped]
    if not (parts or (measured and not files)):
        problems = "".join(f" {what}: {why}." for what, why in skipped[:3])
        wanted = "; ".join(reader.looks_for for reader, _ in readers)
        raise UsageError(f"no usable profile in {root}.{problems} Looked for {wanted}.")
    present = {part.rank for part in parts} or {row["rank"] for row in (measured or {})["ranks"]}
    known_steps = {step for part in parts for step in part.values("steps", "step") if step is not None}
    for flag, chosen, there in (("ranks", ranks, present), ("steps", steps, known_steps)):
        if chosen is not None and there.isdisjoint(chosen):
            raise UsageError(
                f"--{flag} chooses nothing: the profile has {flag} {format_cpu_list(there) or 'none'}."
            )
    parts = [part._replace(path=os.path.relpath(part.path, base)) for part in parts]
    if not measured:
        return run_recipes(
            assemble(parts, ranks, steps), recipes, names, skipped, progress("analysing", len(names))
        )
    profile = with_measurements(assemble(parts, ranks, steps) if parts else None, measured, ranks)
    analysis = run_recipes(profile, recipes, names, skipped, progress("analysing", len(names)))
    # The whole run says more of a rank than a few profiled steps do.
    own = [Finding(**found) for found in measured["findings"]]
    told = {(found.kind, rank) for found in own for rank in found.ranks}
    analysis.findings[:] = own + [
        f for f in analysis.findings if not any((f.kind, r) in told for r in f.ranks)
    ]
    analysis.tables.update({"history": profile.history, "lines": profile.lines, **analysis.tables})
    return analysis._replace(measured=measured)


def _parts(
    units: Sequence[Unit],
    recordings: Iterable[Recording | str],
    skipped: Skipped,
    on_done: Callable[[], None],
) -> list[Part]:
    import polars as pl

    from glaunch.analysis.profile import table

    parts = []
    for (reader, (path, *_)), found in zip(units, recordings, strict=True):
        on_done()
        if isinstance(found, str):
            skipped.append((path, found))
        elif (rank := rank_of(found, path, len(units) == 1)) is None or not 0 <= rank < 1 << 31:
            skipped.append((path, "it does not say which rank it is; put that in its name, as in rank3.json"))
        else:
            try:
                tables = {name: table(name, rank, columns) for name, columns in found.tables.items()}
            except (ValueError, TypeError, KeyError, OverflowError, pl.exceptions.PolarsError) as error:
                skipped.append((path, f"its values do not fit: {str(error).splitlines()[0]}"))
                continue
            skipped += found.skipped
            parts.append(Part(path, reader.name, rank, replace(found, tables={}), tables))
    return parts
