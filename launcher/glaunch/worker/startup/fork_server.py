"""`--preload`: import the modules once, then fork a worker for each order. The keeper is at the other end."""

from __future__ import annotations

import array
import gc
import json
import os
import select
import signal
import socket
import sys
from contextlib import suppress
from importlib import import_module
from typing import Any

_DEVICE_FILES = ("/dev/nvidia", "/dev/kfd", "/dev/davinci", "/dev/dri/")
_FORK_SAFE_THREADS = ("jemalloc_bg_thd",)
# What torch imports only when an optimizer or DDP is made, at a cost of over a second.
_LATE_IMPORT = "torch._dynamo"
_PASSED_ON = (signal.SIGUSR1, signal.SIGUSR2)


class _LateImportBell:
    """In a worker, it rings for the server to import the module as well, ready for a restart."""

    def __init__(self, bell: int) -> None:
        self._bell = bell

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name == _LATE_IMPORT:
            with suppress(OSError):
                os.write(self._bell, b".")


class Server:
    def __init__(self, fd: int, probe: Any) -> None:
        self._socket, self._probe = socket.socket(fileno=fd), probe
        self._socket.set_inheritable(False)
        self._forked = probe.load("forked")
        self._own_variables: set[str] = set()
        self._problem: str | None = None

    def serve(self) -> None:
        """Returns only in a worker, once its script has ended."""
        signal.pthread_sigmask(
            signal.SIG_BLOCK, _PASSED_ON
        )  # Slurm's warning goes to every process of the job.
        settings = self._receive()
        sys.path[0] = self._forked.first_path(settings["argv"])
        sys.argv[:] = self._forked.script_words(settings["argv"])
        before = dict(os.environ)
        self._problem = self._import(settings["modules"], set(settings["personal"]))
        self._own_variables = {name for name, value in os.environ.items() if before.get(name) != value}
        self._send(problem=self._problem)
        rung, bell = os.pipe()
        os.set_blocking(bell, False)
        while True:
            if self._socket.fileno() not in select.select([self._socket.fileno(), rung], [], [])[0]:
                os.read(rung, 4096)
                self._problem = self._problem or self._import([_LATE_IMPORT], set())
                continue
            order = self._receive()
            if self._problem or not self._fork():
                for fd in order["fds"]:
                    os.close(fd)
                if self._problem:
                    self._send(problem=self._problem)
                continue
            self._socket.close()
            os.close(rung)
            if settings["may_restart"] and "torch" in sys.modules and _LATE_IMPORT not in sys.modules:
                sys.meta_path.insert(0, _LateImportBell(bell))
            else:
                os.close(bell)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, _PASSED_ON)
            return self._forked.run(order, self._own_variables, self._probe)  # type: ignore[no-any-return]

    def _import(self, modules: list[str], personal: set[str]) -> str | None:
        """Why workers cannot be forked afterwards, if so."""
        readers: list[str] = []
        kind: Any = type(os.environ)
        read = kind.__getitem__

        def noting(environ: Any, name: str) -> Any:
            frame: Any = sys._getframe(1)
            while name in personal and frame.f_globals.get("__name__") in ("os", "collections.abc"):
                frame = frame.f_back
            # torch looks at these only to name things.
            if name in personal and not (reader := frame.f_globals.get("__name__", "")).startswith("torch."):
                readers.append(f"{reader} reads {name} as it is imported, and each worker has its own")
            return read(environ, name)

        kind.__getitem__ = noting
        try:
            for name in modules:
                try:
                    import_module(name)
                except BaseException as error:
                    return (
                        readers[0]
                        if readers
                        else f"importing {name} failed with {type(error).__name__}: {error}"
                    )
        finally:
            kind.__getitem__ = read
        gc.freeze()  # Or a worker's first collection would copy every shared page.
        return readers[0] if readers else _danger()

    def _fork(self) -> bool:
        """True in the worker. Its parent ends at once, which leaves it to the keeper like any other worker."""
        answers, answer = os.pipe()
        try:
            if (parent := os.fork()) == 0:
                try:
                    if os.fork() != 0:
                        os._exit(0)
                    os.setsid()
                    os.write(answer, str(os.getpid()).encode())
                except BaseException:
                    os._exit(1)
                return True
            os.close(answer)
            answer = -1
            pid = os.read(answers, 32)
            os.waitpid(parent, 0)
            self._send(**{"pid": int(pid)} if pid else {"problem": "the system refused a fork"})
            return False
        finally:
            for fd in {answers, answer} - {-1}:
                os.close(fd)

    def _send(self, **content: object) -> None:
        body = json.dumps({"kind": "answer", **content}).encode()
        self._socket.sendall(len(body).to_bytes(4, "big") + body)

    def _receive(self) -> dict[str, Any]:
        fds = array.array("i")
        header, extras, _, _ = self._socket.recvmsg(4, socket.CMSG_LEN(2 * fds.itemsize), socket.MSG_WAITALL)
        if len(header) < 4:
            os._exit(0)
        for _, _, data in extras:
            fds.frombytes(data)
        return {
            **json.loads(self._socket.recv(int.from_bytes(header, "big"), socket.MSG_WAITALL)),
            "fds": list(fds),
        }


def _danger() -> str | None:
    for fd in os.listdir("/proc/self/fd"):
        with suppress(OSError):
            if (path := os.readlink(f"/proc/self/fd/{fd}")).startswith(_DEVICE_FILES):
                return f"preloading opened the device {path}, which a forked process cannot use"
    for backend in ("cuda", "xpu", "npu"):
        with suppress(Exception):
            if getattr(sys.modules["torch"], backend).is_initialized():
                return f"preloading initialised {backend}, which a forked process cannot use"
    if len(os.listdir("/proc/self/task")) > 1:
        # A library that is ready for forks, as OpenBLAS is, stops its threads at the first.
        with __import__("warnings").catch_warnings(record=True):
            if (trial := os.fork()) == 0:
                os._exit(0)
        os.waitpid(trial, 0)
    names = []
    for thread in set(os.listdir("/proc/self/task")) - {str(os.getpid())}:
        with suppress(OSError), open(f"/proc/self/task/{thread}/comm") as file:
            names.append(file.read().strip())
    if unsafe := [name for name in names if name not in _FORK_SAFE_THREADS]:
        return f"preloading started {len(unsafe)} thread{'s' * (len(unsafe) > 1)}, which a fork would lose"
    return None
