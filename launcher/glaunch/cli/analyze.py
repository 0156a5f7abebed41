"""`glaunch analyze`."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import click

from glaunch.cli.printing import print_json, print_table
from glaunch.cli.run_access import current_status, json_option
from glaunch.config import values
from glaunch.config.layer import SourcedValue
from glaunch.errors import LAUNCHER_FAILED, UsageError
from glaunch.runs import measurements
from glaunch.runs.profiles import analysis_inputs
from glaunch.runs.run import find_run, stored

if TYPE_CHECKING:
    from glaunch.analysis.analyze import Progress
    from glaunch.registry.registry import Registry


@click.command()
@click.argument("target", metavar="[PATH_OR_RUN]", default="last", type=click.Path())
@click.option(
    "-m", "--mode", "modes", metavar="NAME", multiple=True, help="A recipe to run; all if not given."
)
@click.option("--list", "wants_list", is_flag=True, help="Describe the recipes.")
@click.option(
    "-o", "--output", metavar="DIR", type=click.Path(), help="Where to write; beside the input if not given."
)
@click.option("--ranks", metavar="LIST", help="Only these, as in 0-3,8.")
@click.option("--steps", metavar="LIST", help="Only these, as in 6-8.")
@click.option("--force", is_flag=True, help="Read files that are, or unpack to, over 2 GB.")
@click.option("-q", "--quiet", is_flag=True, help="Print only the findings and the report's path.")
@click.option("-p", "--plugin", "requests", metavar="PLUGIN", multiple=True, help="As for a launch.")
@click.option("--set", "assignments", metavar="NAME.KEY=VALUE", multiple=True, help="As for a launch.")
@json_option
def analyze(
    target: str,
    modes: tuple[str, ...],
    wants_list: bool,
    output: str | None,
    ranks: str | None,
    steps: str | None,
    force: bool,
    quiet: bool,
    requests: tuple[str, ...],
    assignments: tuple[str, ...],
    as_json: bool,
) -> int:
    """Find the slow rank or link in a run or its profiles.

    Reads Ascend, NCCL and gloo profiles and Flight Recorder dumps from a folder, a file or a run. For a run, it
    also draws the measurements of all its steps, which need no profile.
    """
    from glaunch.analysis import analyze as analysis_steps
    from glaunch.analysis.reading import SIZE_LIMIT

    registry = _registry(requests, assignments)
    if wants_list:
        _print_recipes(registry, as_json)
        return 0
    chosen = {
        name: None if text is None else SourcedValue(text, f"--{name}", "").read(values.numbers)
        for name, text in (("ranks", ranks), ("steps", steps))
    }
    root, title, files, measured = _locate(target)
    with _progress(is_shown=not (quiet or as_json) and os.isatty(2)) as progress:
        analysis = analysis_steps.analyze(
            root,
            registry,
            files=files,
            modes=[str(mode) for listed in modes for mode in values.items(listed)] or ["all"],
            size_limit=sys.maxsize - 1 if force else SIZE_LIMIT,
            progress=progress,
            measured=measured,
            **chosen,
        )
        from glaunch.analysis import writing
        from glaunch.cli.analysis_summary import print_summary

        progress("writing", 1)
        report = writing.write_output(
            analysis, output or (root if files is not None else writing.default_output(root)), title
        )
    if as_json:
        for piece in writing.json_pieces(analysis, report):
            sys.stdout.buffer.write(piece.encode())
    else:
        print_summary(analysis, report, quiet)
    return LAUNCHER_FAILED if analysis.failed else 0


def _registry(requests: tuple[str, ...], assignments: tuple[str, ...]) -> "Registry":
    from glaunch.cli.arguments import Arguments
    from glaunch.config.resolve import resolve
    from glaunch.registry.registry import Registry

    words = [*(f"--plugin={request}" for request in requests), *(f"--set={text}" for text in assignments)]
    resolved = resolve(Arguments(words).layer)
    registry = Registry(resolved.job.plugin, resolved.merged.plugins)
    registry.load_general()
    return registry


def _locate(target: str) -> tuple[str, str, list[str] | None, dict[str, Any] | None]:
    """The path, what to call it, and for a run its files and measurements. A run's results belong in its record."""
    if os.path.exists(target):
        return target, os.path.basename(os.path.abspath(target)), None, None
    try:
        run = find_run(target)
    except UsageError as error:
        raise UsageError(f"there is no file or folder {target}, and {error}") from None
    current_status(run)  # It brings a remote run's record up to date.
    files, measured = analysis_inputs(run.folder, stored(run).get("log_folder")), measurements.snapshot(run)
    if not (files or measured["steps"]):
        raise UsageError(
            f"run {run.id} has no profile, and no steps were measured. Launch it with --profile-steps all --profile, "
            "or get its profile with glaunch fetch."
        )
    folder = measurements.folder_of(run.folder)
    measured["history"] = folder and measurements.stored_document(folder, measurements.HISTORY)
    return run.folder, f"run {run.name or run.id}", files, measured if measured["steps"] else None


@contextmanager
def _progress(is_shown: bool) -> "Iterator[Progress]":
    if not is_shown:
        yield lambda stage, total: lambda: None
        return
    from rich import progress
    from rich.console import Console

    columns = (progress.TextColumn("{task.description}"), progress.BarColumn(), progress.MofNCompleteColumn())
    # It is drawn by those who advance it: a thread of its own would make forking the readers unsafe.
    with progress.Progress(*columns, console=Console(stderr=True), transient=True, auto_refresh=False) as bar:
        task = bar.add_task("looking for profiles", total=None)

        def begin(stage: str, total: int) -> Callable[[], None]:
            bar.reset(task, description=stage, total=total)
            return lambda: bar.update(task, advance=1, refresh=True)

        yield begin


def _print_recipes(registry: "Registry", as_json: bool) -> None:
    from glaunch.analysis.analyze import all_recipes

    found = [
        {
            "name": name,
            "description": (type(recipe).__doc__ or "").partition("\n")[0],
            "needs": list(recipe.needs),
        }
        for name, (recipe, _) in all_recipes(registry).items()
    ]
    if as_json:
        print_json({"recipes": found})
    else:
        print_table(("MODE", "GIVES"), [(recipe["name"], recipe["description"]) for recipe in found])
