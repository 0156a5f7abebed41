"""`--preload`: import the modules once, then fork a worker for each request. The reaper is at the other end."""

from __future__ import annotations

import array
import gc
import json
import os
import select
import signal
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from importlib import import_module
from typing import Any

_DEVICE_FILES = ("/dev/nvidia", "/dev/kfd", "/dev/davinci", "/dev/dri/")
_FORK_SAFE_THREADS = ("jemalloc_bg_thd",)
# What torch imports only when an optimizer or DDP is made, at a cost of over a second.
_LATE_IMPORT = "torch._dynamo"
_CAP_SYS_NICE = 23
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
        self._forked, self._prelude = probe.load("forked"), probe.load("prelude")
        self._seeds = probe.load("seeds").Seeds(probe)
        self._environ = dict(os.environ)
        self._steps: list[tuple[str, dict[str, str], set[str]]] = []
        self._problem: str | None = None
        self._rung, self._bell = os.pipe()
        """A worker writes a dot for the late import, or a line that says why it could not stay forked."""
        os.set_blocking(self._bell, False)

    def serve(self) -> None:
        """Returns only in a worker, once its script has ended."""
        # Slurm's warning goes to every process of the job.
        signal.pthread_sigmask(signal.SIG_BLOCK, _PASSED_ON)
        settings = self._receive()
        sys.path[0] = self._forked.first_path(settings["argv"])
        sys.argv[:] = self._forked.script_words(settings["argv"])
        with _at_idle_priority() if settings["is_learned"] else nullcontext():
            self._problem = self._preload(settings)
        self._send(problem=self._problem)
        while True:
            if self._rung in select.select([self._socket.fileno(), self._rung], [], [])[0]:
                self._hear(os.read(self._rung, 1 << 16).decode(errors="replace").lstrip("."))
                continue
            request = self._receive()
            self._seeds.before_fork()
            if not self._problem and self._fork():
                return self._be_worker(request, settings["may_restart"])
            for fd in request["fds"]:
                os.close(fd)
            if self._problem:
                self._send(problem=self._problem)

    def _preload(self, settings: dict[str, Any]) -> str | None:
        try:
            foreseen = self._prelude.foresee(settings["argv"], settings["modules"])
        except self._prelude.UnforeseeableError as error:
            return str(error)
        for module, variables in foreseen:
            before, known = dict(os.environ), set(sys.modules)
            os.environ.update(variables)
            drawn = self._seeds.states()
            if problem := self._import([module], set(settings["personal"])):
                return problem
            # In a plain start that may come after the script has set its seed.
            if settings["is_learned"] and not drawn.items() <= self._seeds.states().items():
                return f"importing {module} draws random numbers"
            # The script must find them unset, as it may look before it sets them.
            for name in [name for name, value in variables.items() if os.environ.get(name) == value]:
                os.environ.update({name: before[name]}) if name in before else os.environ.pop(name)
            self._steps.append(
                (module, variables, set(filter(_is_installed_package, sys.modules.keys() - known)))
            )
        return _danger()

    def _hear(self, said: str) -> None:
        if self._problem:
            return
        if said:
            self._problem = said.partition("\n")[0]
            self._send(problem=self._problem)
        else:
            self._problem = self._import([_LATE_IMPORT], set()) or _danger()

    def _be_worker(self, request: dict[str, Any], may_restart: bool) -> None:
        def on_mismatch(why: str, is_starting: bool) -> None:
            late = (
                "its first lines run again"
                if is_starting
                else "too late to start it again, so that had no effect"
            )
            with suppress(OSError):
                os.write(self._bell, f"{why}; {late}\n".encode(errors="replace"))
            if is_starting:
                os.chdir(folder)
                self._forked.start_plainly(request, self._environ)

        folder = os.getcwd()
        self._socket.close()
        os.close(self._rung)
        if may_restart and "torch" in sys.modules and _LATE_IMPORT not in sys.modules:
            sys.meta_path.insert(0, _LateImportBell(self._bell))
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _PASSED_ON)
        self._seeds.in_worker()
        own_variables = {name for name, value in os.environ.items() if self._environ.get(name) != value}
        sets_threads = any("OMP_NUM_THREADS" in variables for _, variables, _ in self._steps)
        self._forked.settle_in(request, own_variables, sets_threads, self._probe)
        self._prelude.Guard(self._steps, on_mismatch).start()
        self._forked.run(request["argv"])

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
        return readers[0] if readers else None

    def _fork(self) -> bool:
        """True in the worker. Its parent ends at once, which leaves it to the reaper like any other worker."""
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


@contextmanager
def _at_idle_priority() -> Iterator[None]:
    """Only with the right to leave it again, or the workers would inherit it."""
    resource = import_module("resource")
    may_return = resource.getrlimit(resource.RLIMIT_NICE)[0] >= 20 - os.nice(0)
    with suppress(OSError), open("/proc/self/status") as file:
        rights = next(int(line.split()[1], 16) for line in file if line.startswith("CapEff"))
        with open("/proc/self/uid_map") as users:
            may_return |= bool(rights >> _CAP_SYS_NICE & 1) and users.read().split() == [
                "0",
                "0",
                "4294967295",
            ]
    is_idle = False
    with suppress(OSError):
        if may_return and os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
            is_idle = True
    yield
    if is_idle:
        os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))


def _is_installed_package(name: str) -> bool:
    """The standard library reads no variable as it is imported that a script would set."""
    path = getattr(sys.modules[name], "__file__", None) if "." not in name else None
    return bool(path and ("-packages" in path or not path.startswith(os.path.dirname(os.__file__))))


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
