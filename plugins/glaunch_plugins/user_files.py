"""Reading the small YAML and JSON files that users write for a provider."""

import io
import json
import re
from typing import Any

import glaunch

_LARGEST = 1 << 20


def read_utf8(path: str) -> str:
    if re.search("[\ud800-\udfff]", content := glaunch.read_text(path)):
        raise glaunch.UsageError(f"{path} is neither UTF-8 nor UTF-16. Save it as UTF-8.")
    return content


def read_yaml(path: str, content: str, *, keep_text: bool = False) -> Any:
    """With `keep_text`, a key of digits alone does not become a number."""
    import yaml

    try:
        return yaml.load(content, yaml.BaseLoader if keep_text else yaml.SafeLoader)
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        # The parser's own message quotes the line, which may hold a secret.
        mark = getattr(error, "problem_mark", None)
        where = f"{path}, line {mark.line + 1}" if mark else path
        raise glaunch.UsageError(
            f"{where}: this is not valid YAML. Check its quotes and indentation."
        ) from None


def read_table(path: str, complaint: str) -> dict[str, Any]:
    """`complaint` follows the path, if the file holds something else."""
    content = read_utf8(path)
    try:
        found = (
            json.loads(content) if content.lstrip().startswith("{") else _as_json(read_yaml(path, content))
        )
    except json.JSONDecodeError as error:
        raise glaunch.UsageError(
            f"{path}, line {error.lineno}: this is not valid JSON. {error.msg}."
        ) from None
    except (ValueError, TypeError, RecursionError):
        found = None
    if not isinstance(found, dict):
        raise glaunch.UsageError(f"{path} {complaint}")
    return found


def _as_json(value: object) -> Any:
    """YAML has values that JSON lacks, such as dates, and its aliases can make a small file endless."""
    written = io.StringIO()
    for part in json.JSONEncoder(default=str).iterencode(value):
        written.write(part)
        if written.tell() > _LARGEST:
            raise ValueError("too large")
    return json.loads(written.getvalue())
