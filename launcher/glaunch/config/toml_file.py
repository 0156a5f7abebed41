"""Reading a TOML file as people's editors really save it."""

import re
import sys
from typing import Any

from glaunch.config.values import WrittenFloat
from glaunch.encoding import decoded
from glaunch.errors import UsageError, reason

SIZE_LIMIT = 1 << 20

_UNDECODED = "[\udc80-\udcff]"
_MOST_REPAIRS = 100


def read_text(path: str) -> str:
    try:
        with open(path, "rb") as file:
            data = file.read(SIZE_LIMIT + 1)
    except OSError as error:
        raise UsageError(f"cannot read the config file {path}: {reason(error)}. Check the path.") from None
    if len(data) > SIZE_LIMIT:
        raise UsageError(f"{path} is larger than the 1 MB that a config file may have. Is it the right file?")
    try:
        return decoded(data)
    except UnicodeError:
        raise UsageError(f"{path} is not a text file, or is cut short. Save it as UTF-8.") from None


def parse(text: str, path: str) -> dict[str, Any]:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib

    for repairs_left in range(_MOST_REPAIRS, -1, -1):
        try:
            document = tomllib.loads(text, parse_float=WrittenFloat)
            break
        except RecursionError:
            raise UsageError(f"{path}: lists or tables are nested too deeply.") from None
        except ValueError as error:
            if not (repairs_left and (repaired := _with_plain_space(str(error), text))):
                raise UsageError(_explain(str(error), text, path)) from None
            text = repaired
    # Another encoding is harmless in a comment. In a value it would be a silent misreading.
    if not text.isascii() and re.search(r"\\udc[89a-f]", repr(document)):
        lines = enumerate(text.split("\n"), 1)
        line = next((n for n, content in lines if re.search(_UNDECODED, content.partition("#")[0])), 1)
        raise UsageError(f"{path}, line {line}: this is not UTF-8 text. Save the file as UTF-8.")
    return document


def line_of(text: str, table: tuple[str, ...], key: str) -> int | None:
    """The line that sets `key` in `table`, where that can be told without a full parse."""
    current: tuple[str, ...] = ()
    wanted = (*table, key)
    for number, line in enumerate(text.split("\n"), 1):
        line = line.strip()
        if line.startswith("["):
            path = current = _dotted(line[1:].partition("]")[0])
        elif "=" in line and not line.startswith("#"):
            path = current + _dotted(line.partition("=")[0])
        else:
            continue
        if path[: len(wanted)] == wanted:
            return number
    return None


def _dotted(name: str) -> tuple[str, ...]:
    return tuple(part.strip(" \t\"'") for part in name.split("."))


def _with_plain_space(problem: str, text: str) -> str | None:
    """Text copied from a web page has no-break spaces. Replace those that the parser stumbled on."""
    if len(text) > SIZE_LIMIT // 16 or not (place := re.search(r"at line (\d+), column (\d+)", problem)):
        return None
    lines = text.split("\n")
    row, column = int(place[1]) - 1, int(place[2]) - 1
    if (rest := lines[row][column:].lstrip("\u00a0\u202f\u200b\u3000")) == lines[row][column:]:
        return None
    lines[row] = f"{lines[row][:column]} {rest}"
    return "\n".join(lines)


def _explain(problem: str, text: str, path: str) -> str:
    # The line itself is never quoted: it may hold a secret.
    lines = text.rstrip("\n").split("\n")
    place = re.search(r" \(at (?:line (\d+), column \d+|end of document)\)", problem)
    number = min(int(place[1]), len(lines)) if place and place[1] else len(lines)
    line = lines[number - 1]
    if re.search("[\u2018\u2019\u201c\u201d]", line):
        advice = "Replace the curly quotes with straight ones."
    elif re.search("[\u00a0\u200b\u3000\uff01-\uff5e]", line):
        advice = "Retype the line: it holds a special space or full-width punctuation."
    elif "\\" in line:
        advice = "Put text that holds backslashes in 'single quotes'."
    elif "overwrite" in problem or "twice" in problem:
        advice = "Give each key and table once."
    else:
        advice = 'A line is key = value, with text in quotes: script = "train.py".'
    return (
        f"{path}, line {number}: not valid TOML: {problem.removesuffix(place[0] if place else '')}. {advice}"
    )
