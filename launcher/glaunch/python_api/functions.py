"""Packing a function and its arguments into one input file, which `worker/call.py` opens."""

import inspect
import io
import json
import linecache
import marshal
import os
import sys
import tempfile
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from types import CodeType

import cloudpickle

from glaunch.errors import UsageError, reason
from glaunch.messages import size_text
from glaunch.runs.inputs import SIZE_LIMIT
from glaunch.worker.call import CALL

_ROOM_FOR_THE_REST = 1 << 20


@contextmanager
def packed(
    function: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object]
) -> Iterator[dict[str, str]]:
    """Gives the file's `path`, the function's `name` and the version of its `python`."""
    try:
        call = _pickled((function, tuple(args), dict(kwargs)))
    except Exception as error:
        raise UsageError(_why_not(function, args, kwargs, error)) from error
    if len(call) > SIZE_LIMIT - _ROOM_FOR_THE_REST:
        raise UsageError(_why_not(function, args, kwargs, None))
    inside = [path for path in map(os.path.abspath, sys.path) if Path(path).is_relative_to(os.getcwd())]
    about = {
        "python": "{}.{}".format(*sys.version_info),
        "executable": sys.executable,
        "paths": [os.path.relpath(path) for path in inside if not Path(path).is_relative_to(sys.prefix)],
        "own_paths": list(map(os.path.abspath, sys.path)),
        "sources": _cells(call),
    }
    with tempfile.TemporaryDirectory(prefix="glaunch-") as folder:
        with zipfile.ZipFile(path := f"{folder}/{CALL}", "w", strict_timestamps=False) as archive:
            archive.writestr("call.pickle", call)
            archive.writestr("about.json", json.dumps(about))
            # Only the release that wrote a pickle is sure to read it, and the workers may have none.
            for module in Path(cloudpickle.__file__).parent.glob("*.py"):
                archive.write(module, f"cloudpickle/{module.name}")
        yield {
            "path": path,
            "name": getattr(function, "__name__", type(function).__name__),
            "python": str(about["python"]),
        }


def _pickled(value: object) -> bytes:
    """cloudpickle by itself drops a function's file name, which a traceback and a finding need."""

    def reducer_override(pickler: object, part: object) -> object:
        if isinstance(part, CodeType):
            return marshal.loads, (marshal.dumps(part),)
        return cloudpickle.Pickler.reducer_override(pickler, part)

    buffer = io.BytesIO()
    type("Pickler", (cloudpickle.Pickler,), {"reducer_override": reducer_override})(buffer).dump(value)
    return buffer.getvalue()


def _cells(call: bytes) -> dict[str, list[str]]:
    """The source of what was defined in a notebook, for a traceback's lines."""
    cached = ((name, entry) for name, entry in list(linecache.cache.items()) if len(entry) == 4)
    return {
        name: entry[2] for name, entry in cached if not os.path.exists(name) and os.fsencode(name) in call
    }


def _why_not(
    function: Callable[..., object],
    args: Sequence[object],
    kwargs: Mapping[str, object],
    error: Exception | None,
) -> str:
    """Names the part that cannot be pickled or, without an `error`, the largest."""
    parts = {f"args[{index}]": value for index, value in enumerate(args)}
    parts |= {f"the argument {name}": value for name, value in kwargs.items()}
    with suppress(TypeError, ValueError):
        used = inspect.getclosurevars(function)
        parts |= {
            f"the variable {name}, which the function uses,": value
            for name, value in {**used.globals, **used.nonlocals}.items()
        }
    sizes = {}
    for name, value in parts.items():
        try:
            sizes[name] = len(cloudpickle.dumps(value))
        except Exception as own:
            return f"{name} cannot be sent to the workers: {reason(own)}. Make it inside the function."
    if error:
        return f"the function cannot be sent to the workers: {reason(error)}. Make that object inside it."
    largest = max(sizes, key=sizes.__getitem__, default="the function")
    size = f" ({size_text(sizes[largest])})" if sizes else ""
    limit = size_text(SIZE_LIMIT - _ROOM_FOR_THE_REST)
    return f"{largest} makes the call larger than {limit}{size}. Save it to a file, and load it inside the function."
