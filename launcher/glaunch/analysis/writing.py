"""Writing an analysis: JSON, and the output folders, which appear whole or not at all."""

import json
import os
import shutil
import stat
import tempfile
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path

import polars as pl

from glaunch.analysis import measured, msprof_db, msprof_text
from glaunch.analysis.comparison import Comparison
from glaunch.analysis.reading import OUTPUT_FOLDERS
from glaunch.analysis.report.page import report_page
from glaunch.analysis.runner import Analysis
from glaunch.errors import GlaunchError, UsageError, reason

_ROWS_AT_ONCE = 50_000


def summary_document(analysis: Analysis) -> dict[str, object]:
    return {
        "format": 1,
        "source": analysis.profile.format,
        "ranks": analysis.profile.ranks["rank"].to_list(),
        "findings": [{**asdict(found), "ranks": list(found.ranks)} for found in analysis.findings],
        "checked": [what for what, why in analysis.checks.items() if why is None],
        "unchecked": [{"what": what, "why": why} for what, why in analysis.checks.items() if why],
        "skipped": [{"what": what, "why": why} for what, why in analysis.skipped],
    }


def json_pieces(head: Mapping[str, object], tables: Mapping[str, pl.DataFrame]) -> Iterator[str]:
    """In pieces, because the tables can be large."""
    yield json.dumps(head)[:-1] + ', "tables": {'
    for index, (name, frame) in enumerate(tables.items()):
        yield f'{"," if index else ""}\n"{name}": ['
        for number, rows in enumerate(frame.iter_slices(_ROWS_AT_ONCE)):
            yield ("," if number else "") + rows.write_json()[1:-1]
        yield "]"
    yield "}}\n"


def default_output(root: str) -> str:
    folder = root if os.path.isdir(root) else os.path.dirname(root) or os.curdir
    # The mode counts too, for root may write where its owner meant nobody to.
    return folder if os.access(folder, os.W_OK) and os.stat(folder).st_mode & stat.S_IWUSR else os.curdir


def write_output(analysis: Analysis, folder: str, title: str, comparison: Comparison | None = None) -> str:
    """Returns the report's path. Earlier output is replaced only once the new one is complete."""
    try:
        os.makedirs(folder, exist_ok=True)
        staging = tempfile.TemporaryDirectory(prefix=".glaunch-", dir=folder)
    except OSError as error:
        raise UsageError(f"cannot write to {folder}: {reason(error)}. Name another folder with -o.") from None
    with staging:
        try:
            _write_all(analysis, staging.name, title, comparison)
            for name in OUTPUT_FOLDERS:
                if os.path.lexists(target := os.path.join(folder, name)):
                    shutil.move(target, os.path.join(staging.name, f"old-{name}"))
                os.rename(os.path.join(staging.name, name), target)
        except (OSError, msprof_db.DatabaseError, pl.exceptions.PolarsError) as error:
            raise GlaunchError(f"cannot write the results to {folder}: {reason(error)}.") from error
    return os.path.normpath(os.path.join(folder, OUTPUT_FOLDERS[0], "report.html"))


def _write_all(analysis: Analysis, staging: str, title: str, comparison: Comparison | None) -> None:
    own, theirs = (os.path.join(staging, name) for name in OUTPUT_FOLDERS)
    os.mkdir(own)
    os.mkdir(theirs)
    with ThreadPoolExecutor(1) as pool:
        compatible = pool.submit(_write_as_msprof, analysis, theirs)
        tables = {**analysis.tables, **(comparison.tables if comparison else {})}
        for name, content in (
            {f"{name}.csv": frame for name, frame in tables.items()} | analysis.files
        ).items():
            (path := Path(own, name)).parent.mkdir(parents=True, exist_ok=True)
            if isinstance(content, bytes):
                path.write_bytes(content)
            else:
                for_spreadsheets(content).write_csv(path)
        with open(os.path.join(own, "summary.json"), "w") as file:
            json.dump(summary_document(analysis), file, indent=2)
        with open(os.path.join(own, "report.html"), "wb") as page:
            page.write(report_page(analysis, title, comparison))
        compatible.result()


def _write_as_msprof(analysis: Analysis, folder: str) -> None:
    is_text = analysis.profile.format == "ascend-text"
    if is_text:
        msprof_text.write(analysis, folder)
    if analysis.profile.format != measured.FORMAT:
        msprof_db.write(analysis, folder, with_basics=not is_text)


def for_spreadsheets(frame: pl.DataFrame) -> pl.DataFrame:
    """Lists become text, and text that a spreadsheet would take for a formula gets a leading quote."""
    frame = frame.with_columns(pl.selectors.list().cast(pl.List(pl.String)).list.join(" "))
    formula = r"^[=+\-@\t\r]"
    risky = [
        name
        for name, dtype in frame.schema.items()
        if dtype == pl.String and frame[name].str.contains(formula).any()
    ]
    return frame.with_columns(pl.col(name).str.replace(formula, "'$0") for name in risky)
