"""One set of names for operations, and the sizes of element types, however a profiler spells them."""

import json
import re
from functools import cache
from math import prod

_KINDS = (
    *(("reducescatter", "reduce_scatter"), ("allreduce", "all_reduce"), ("allgather", "all_gather")),
    *(
        ("alltoall", "all_to_all"),
        ("sendrecv", "send_recv"),
        ("send", "send"),
        ("recv", "recv"),
        ("receive", "recv"),
    ),
    *((name, name) for name in ("broadcast", "barrier", "reduce", "gather", "scatter")),
)
P2P = ("send", "recv", "send_recv")
EVENTS = frozenset({"host_events", "device_events"})
_NAMED_SIZES = {
    **dict.fromkeys(("bool", "byte", "char", "signedchar", "unsignedchar"), 1),
    **dict.fromkeys(("half", "short", "shortint"), 2),
    **dict.fromkeys(("float", "int", "unsignedint"), 4),
    **dict.fromkeys(("double", "long", "longint", "complexfloat", "complex<float>"), 8),
}


@cache
def kind_of(name: str) -> str:
    letters = name.lower().replace("_", "")
    return next((kind for word, kind in _KINDS if word in letters), name)


@cache
def element_size(dtype: str) -> int | None:
    name = dtype.removeprefix("c10::").lower().replace(" ", "")
    bits = re.search(r"\d+", name)
    return _NAMED_SIZES.get(name) or (int(bits[0]) // 8 or None if bits else None)


def byte_count(dims: object, dtype: object) -> int | None:
    """Of a tensor with these dimensions, or of a list of such tensors."""
    if not (isinstance(dims, list) and isinstance(dtype, str) and (size := element_size(dtype))):
        return None
    shapes = dims if dims and isinstance(dims[0], list) else [dims]
    return int(sum(prod(map(int, shape)) for shape in shapes)) * size


def whole_numbers(listed: object) -> list[int] | None:
    """A list that a profiler wrote as text. One that it cut short with `...` is unknown."""
    try:
        numbers = json.loads(listed) if isinstance(listed, str) else listed
    except ValueError:
        return None
    return numbers if isinstance(numbers, list) and numbers and set(map(type, numbers)) == {int} else None
