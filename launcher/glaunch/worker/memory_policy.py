"""The calling thread's NUMA memory policy. The C library has no wrappers for these system calls."""

from __future__ import annotations

import ctypes
import errno
import os
from collections.abc import Iterable

_MODES = {"preferred": 1, "bind": 2, "interleave": 3}
_SET_AND_GET = {"x86_64": (238, 239), "aarch64": (237, 236), "riscv64": (237, 236), "ppc64le": (261, 260)}
_NODES = 1024
_WORD = 8 * ctypes.sizeof(ctypes.c_ulong)
_Mask = ctypes.c_ulong * (_NODES // _WORD)


class MemoryPolicy:
    def __init__(self, name: str | None = None, nodes: Iterable[int] = ()) -> None:
        self._mode = ctypes.c_int(_MODES[name] if name else 0)
        self._mask = _Mask()
        for node in nodes:
            self._mask[node // _WORD] |= 1 << node % _WORD

    @classmethod
    def current(cls) -> MemoryPolicy:
        policy = cls()
        _call(1, ctypes.byref(policy._mode), policy._mask, ctypes.c_ulong(_NODES), None, ctypes.c_ulong(0))
        return policy

    def apply(self) -> None:
        """New threads and children inherit it, and it survives exec. Raises `OSError` if refused."""
        _call(0, ctypes.c_long(self._mode.value), self._mask, ctypes.c_ulong(_NODES + 1))


def _call(which: int, *arguments: object) -> None:
    if os.uname().sysname != "Linux" or os.uname().machine not in _SET_AND_GET:
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))
    number = ctypes.c_long(_SET_AND_GET[os.uname().machine][which])
    if ctypes.CDLL(None, use_errno=True).syscall(number, *arguments) != 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
