"""Whether this node is fit for an attempt: the built-in checks, the site's command and `glaunch_health_check`."""

import glob
import os
import subprocess
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import cast

from glaunch import messages
from glaunch.config.job import Job
from glaunch.errors import GlaunchError, reason
from glaunch.host.model import Device
from glaunch.monitor.devices import fault_of
from glaunch.process.event_loop import EventLoop
from glaunch.provider import Check
from glaunch.registry.registry import Registry, blamed_on

_PORTS = "/sys/class/infiniband/*/ports/*/state"
_USUAL_TIME, _BETWEEN_TRIES = 0.01, 10.0


class HealthChecks:
    def __init__(self, job: Job, registry: Registry, devices: Iterable[Device], ports: str = _PORTS) -> None:
        self._job, self._devices = job, list(devices)
        self._hooks = registry.callers("glaunch_health_check")
        self._links = [path for path in glob.glob(ports) if _is_active(path)]
        self.current = ""
        """The check that is running."""

    def __iter__(self) -> Iterator[Check]:
        own = {
            "devices": self._device_fault,
            "rdma": self._link_fault,
            "folder": _folder_fault,
            "command": self._command_fault,
        }
        for name, look in own.items():
            self.current = name
            if fault := look():
                yield Check(self.current, "problem", fault)
        for source, hook in self._hooks.items():
            self.current = f"the plugin {source.name}"
            with blamed_on(source, "glaunch_health_check"):
                for result in cast("list[Check | Iterable[Check]]", hook(job=self._job)):
                    yield from [result] if isinstance(result, Check) else result

    def _device_fault(self) -> str | None:
        faults = ((device, fault_of(device)) for device in self._devices)
        return next((f"the GPU at {device.pci} {fault}" for device, fault in faults if fault), None)

    def _link_fault(self) -> str | None:
        down = (path.split("/")[-4] for path in self._links if not _is_active(path))
        return next((f"the RDMA link of {name} has gone down" for name in down), None)

    def _command_fault(self) -> str | None:
        if not (command := self._job.health_command):
            return None
        try:
            done = subprocess.run(
                command,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                env={**os.environ, **self._job.env},
                timeout=self._job.health_timeout,
            )
        except subprocess.TimeoutExpired:
            return f"{command[0]} did not end in time"
        except OSError as error:
            return f"{command[0]} cannot run: {reason(error)}"
        said = (done.stderr or done.stdout).decode(errors="replace").strip().rpartition("\n")[2][:200]
        return (
            f"{command[0]} exited with {done.returncode}{said and f' ({said})'}" if done.returncode else None
        )


class Health:
    """The checks run in a thread, since a broken device or file system can keep a call for ever."""

    def __init__(
        self, checks: HealthChecks, loop: EventLoop, timeout: float, mask: Callable[[str], str]
    ) -> None:
        self._checks, self._loop, self._timeout, self._mask = checks, loop, timeout, mask
        self._round: int | None = None
        self._verdict: list[str] = []
        self._thread: threading.Thread | None = None
        self._began = 0.0

    def verdict(self, round_number: int) -> str | None:
        """`None` while that round's checks run; then the problem, or an empty text. After a problem they run again."""
        is_running = self._thread is not None and self._thread.is_alive()
        age = time.monotonic() - self._began
        if not is_running and (round_number != self._round or (any(self._verdict) and age > _BETWEEN_TRIES)):
            self._round, self._verdict, self._began = round_number, [], time.monotonic()
            self._thread = threading.Thread(target=self._run, name="health", daemon=True)
            self._thread.start()
            self._thread.join(_USUAL_TIME)
        elif is_running and age > self._timeout:
            return f"the check of {self._checks.current} took over {self._timeout:g} s"
        return self._verdict[0] if self._verdict else None

    def await_verdict(self, round_number: int) -> str:
        while (verdict := self.verdict(round_number)) is None and not self._loop.is_ending:
            self._loop.until(lambda: self._loop.is_ending, 0.05)
        return verdict or ""

    def _run(self) -> None:
        try:
            problem = next((check.message for check in self._checks if check.status == "problem"), "")
        except GlaunchError as error:
            # A check that is itself broken would otherwise evict every node.
            messages.warn(f"{error} The node counts as healthy.")
            problem = ""
        self._verdict.append(self._mask(problem.rstrip(".")))


def _is_active(state_file: str) -> bool:
    with suppress(OSError), open(state_file) as file:
        return "ACTIVE" in file.read()
    return False


def _folder_fault() -> str | None:
    try:
        os.statvfs(os.getcwd())
        with os.scandir() as entries:
            next(entries, None)
    except OSError as error:
        return f"the working folder does not answer: {reason(error)}"
    return None
