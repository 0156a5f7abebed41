"""Write docs/settings.md from the table that defines the settings. A test checks that it is current."""

from dataclasses import MISSING, fields
from pathlib import Path

from glaunch.cli.arguments import FLAGS
from glaunch.cli.config import spelt
from glaunch.cli.help import flag_groups, spelling
from glaunch.config.job import Job
from glaunch.config.option import TORCHRUN

PAGE = Path(__file__).resolve().parent.parent / "docs/settings.md"
INTRODUCTION = """\
# Settings

<!-- Written by scripts/write_reference.py. -->

Each flag is also a key of a [config file](config.md) and a variable: `--max-restarts` is `max-restarts` and
`GLAUNCH_MAX_RESTARTS`. Those marked † are torchrun's and also read `PET_MAX_RESTARTS` and so on. The keys
`script` and `args` have no flag. `--config` and `--preset` have variables; `--set`, `--dry-run`, `--json` and
the help flags exist only on the command line.

A TIME is seconds, or `30m`, `1h30m`, `01:30:00`, `2-00:00:00`. A SIZE is bytes, or `64K`, `500MB`, `2GiB`, in
powers of 1024. A switch is turned off again with `--standalone=false`.
"""


def page() -> str:
    defaults = {field.name: field.default for field in fields(Job) if field.default is not MISSING}
    parts = [INTRODUCTION]
    for title, keys in flag_groups().items():
        rows = ["| Flag | Default | Meaning |", "|---|---|---|"]
        for key in keys:
            option = FLAGS[key]
            default = spelt(key, defaults.get(key)) if option.metavar else None
            also = "".join(f" Also `{name}`." for name in option.variables)
            mark = " †" if option.since == TORCHRUN and key != "help" else ""
            rows.append(
                f"| `{spelling(key)}`{mark} | {f'`{default}`' if default else ''} | {option.help}{also} |"
            )
        parts.append(f"## {title}\n\n" + "\n".join(rows) + "\n")
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
