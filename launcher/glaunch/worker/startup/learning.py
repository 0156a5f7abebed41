"""Noting which installed modules a script imports as it starts, for a restart to have imported already."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from importlib.machinery import PathFinder
from typing import Any

_HERE = os.path.dirname(__file__)
_LATE_IMPORT = "torch._dynamo"
_OF_TORCH = (b"TORCH", b"PYTORCH", b"TRITON", b"CUDA")
_MACHINERY = ("importlib", "importlib.util", "os", "collections.abc", "_collections_abc")


class Learner:
    """It learns nothing after the script has changed a variable, which a later import might read.

    The constants at the top of a script are an exception: the fork server sets those itself.
    """

    def __init__(self, tell: Callable[[str], None]) -> None:
        self._tell, self._pid = tell, os.getpid()
        self._told: set[str] = set()
        self._changed: set[bytes] = set()
        for name in ("putenv", "unsetenv"):
            setattr(os, name, self._noting(getattr(os, name)))
        sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: Any = None, target: object = None) -> None:
        if name in self._told or os.getpid() != self._pid:
            return
        if name == _LATE_IMPORT:
            is_learned = "torch" in self._told and not any(one.startswith(_OF_TORCH) for one in self._changed)
        else:
            caller = _caller(sys._getframe(1))
            is_at_the_top = (
                caller
                and caller.f_code.co_name == "<module>"
                and not _is_installed(caller.f_code.co_filename)
            )
            is_asked_for = is_at_the_top and name.partition(".")[0] in _names_in(caller.f_code)
            spec = PathFinder.find_spec(name, path) if is_asked_for and not self._changed else None
            is_learned = bool(spec and _is_installed(spec.origin or ""))
        if is_learned:
            self._told.add(name)
            self._tell(name)

    def _noting(self, change: Callable[..., None]) -> Callable[..., None]:
        def noted(name: Any, *value: Any) -> None:
            frame = caller = _caller(sys._getframe(1))
            while frame and not (
                frame.f_code.co_name == "<module>" and _is_installed(frame.f_code.co_filename)
            ):
                frame = frame.f_back
            is_foreseen = not self._told and caller and caller.f_globals.get("__name__") == "__main__"
            direct = _caller(sys._getframe(1), "<frozen")
            is_the_probes = direct and direct.f_code.co_filename.startswith(_HERE)
            if not (frame or is_foreseen or is_the_probes):
                self._changed.add(os.fsencode(name))
            change(name, *value)

        return noted


def _caller(frame: Any, skipped: str | tuple[str, ...] = ("<frozen", _HERE)) -> Any:
    while frame and (
        frame.f_code.co_filename.startswith(skipped) or frame.f_globals.get("__name__") in _MACHINERY
    ):
        frame = frame.f_back
    return frame


def _names_in(code: Any) -> set[str]:
    return {name.partition(".")[0] for name in code.co_names}


def _is_installed(path: str) -> bool:
    """A project's own modules may be edited between attempts, and may do anything as they are imported."""
    return "-packages/" in path
