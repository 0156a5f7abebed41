"""A worker of `glaunch.launch(function)`: it makes the call, and leaves the result among its artifacts."""

from __future__ import annotations

import json
import linecache
import os
import pickle
import sys
import traceback
import zipfile
from importlib import import_module
from typing import Any

# glaunch itself may not be importable here.
CALL, RESULT, TRACEBACK = "glaunch-call.zip", "result.pickle", "traceback.txt"
_BAD_INPUT = 2


def main() -> None:
    parcel = os.path.join(os.environ["GLAUNCH_INPUTS_DIR"], CALL)
    with zipfile.ZipFile(parcel) as archive:
        about = json.loads(archive.read("about.json"))
        if (own := "{}.{}".format(*sys.version_info)) != about["python"]:
            print(
                f"the function is from Python {about['python']}, and {sys.executable} is {own}.",
                file=sys.stderr,
            )
            sys.exit(_BAD_INPUT)
        paths = about["paths"] + (about["own_paths"] if about["executable"] == sys.executable else [])
        sys.path[:1] = [parcel, *map(os.path.abspath, paths)]
        linecache.cache.update((name, (0, None, lines, name)) for name, lines in about["sources"].items())
        try:
            with archive.open("call.pickle") as file:
                function, args, kwargs = pickle.load(file)
            result = function(*args, **kwargs)
            _save(RESULT, lambda file: _pickler(file).dump(result))
        except Exception:
            _save(TRACEBACK, lambda file: file.write(traceback.format_exc().encode(errors="replace")))
            raise


def _save(name: str, write: Any) -> None:
    os.makedirs(folder := os.environ["GLAUNCH_ARTIFACTS_DIR"], exist_ok=True)
    with open(partial := os.path.join(folder, f"{name}.partial"), "wb") as file:
        write(file)
    os.replace(partial, os.path.join(folder, name))


def _pickler(file: Any) -> Any:
    base: Any = import_module("cloudpickle").Pickler

    def reducer_override(self: Any, value: Any) -> Any:
        """A tensor arrives on the CPU, and its memory is written without a copy."""
        torch = sys.modules.get("torch")
        if not (torch and type(value) is torch.Tensor and value.layout == torch.strided and value.numel()):
            return base.reducer_override(self, value)
        if value.is_meta or value.is_quantized or getattr(value, "is_nested", False):
            return NotImplemented
        plain = value.detach().cpu().resolve_conj().resolve_neg().contiguous()
        memory = (import_module("ctypes").c_ubyte * (plain.numel() * plain.element_size())).from_address(
            plain.data_ptr()
        )
        memory.owner = plain
        return _tensor, (pickle.PickleBuffer(memory), plain.dtype, tuple(plain.shape))

    return type("Pickler", (base,), {"reducer_override": reducer_override})(file, 5)


def _tensor(memory: bytearray, dtype: Any, shape: tuple[int, ...]) -> Any:
    """It travels by value, since this module runs as `__main__`."""
    return __import__("torch").frombuffer(memory, dtype=dtype).reshape(shape)


if __name__ == "__main__":
    main()
