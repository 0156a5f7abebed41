"""Python runs this at start-up under `--profile`. It removes its own traces and waits for `import torch`.

glaunch itself may not be importable here, so this folder stands alone.
"""

from __future__ import annotations

import os
import sys
from importlib import import_module, util
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import ModuleType
from typing import Any

_HERE = os.path.dirname(os.path.abspath(__file__))


class _AfterTorch:
    def __init__(self, order: str) -> None:
        self._order = order
        self._is_looking = False

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != "torch" or self._is_looking:
            return None
        self._is_looking = True
        try:
            spec = util.find_spec(name)
        finally:
            self._is_looking = False
        loader: Any = spec and spec.loader
        if loader is not None:
            load = loader.exec_module

            def load_then_watch(module: ModuleType) -> None:
                del loader.exec_module
                load(module)
                sys.meta_path.remove(self)
                self._watch(module)

            loader.exec_module = load_then_watch
        return spec

    def _watch(self, torch: ModuleType) -> None:
        profiling: Any = ModuleType("glaunch_profiling")
        SourceFileLoader(profiling.__name__, os.path.join(_HERE, "profiling.py")).exec_module(profiling)
        first, last, folder = self._order.split(":", 2)
        profiling.Window(torch, int(first), int(last), folder).watch()


def _start() -> None:
    # The worker's own children are not profiled.
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
    rest = [
        entry
        for entry in os.environ.pop("PYTHONPATH", "").split(os.pathsep)
        if os.path.abspath(entry) != _HERE
    ]
    if rest:
        os.environ["PYTHONPATH"] = os.pathsep.join(rest)
    if order := os.environ.pop("_GLAUNCH_PROFILE", None):
        sys.meta_path.insert(0, _AfterTorch(order))
    own = sys.modules.pop("sitecustomize")
    try:
        if util.find_spec("sitecustomize"):
            import_module("sitecustomize")
    finally:
        sys.modules.setdefault("sitecustomize", own)


if __name__ == "sitecustomize":
    _start()
