"""A container's first process. It starts the launcher, and afterwards keeps the container for the client to empty.

Its states are `waiting`, `running`, and then `ended` or `displaced`. An agent sends it a word, and gets the state.
"""

import json
import os
import select
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from typing import Any
from zipfile import ZipFile

from glaunch.errors import LAUNCHER_FAILED, SIGNAL_BASE, reason
from glaunch.remote.agent import folders
from glaunch.remote.containers import container_log
from glaunch.remote.containers.layout import REPLACE_CODE, SOCKET, HolderPlan
from glaunch.runs import node_records

_TICK = 0.05
_BETWEEN_PROBES = 1.0
_TIME_TO_HANG_UP = 2.0
_TIME_TO_COME_BACK = 10.0
"""For a client whose link is cut just as the container is taken away."""


def hold(parcel: ZipFile, scratch: str) -> int:
    try:
        return _Holder(parcel, scratch).run()
    except OSError as error:
        print(
            f"cannot prepare {error.filename}: {reason(error)}. The job's user must be able to write there."
        )
        return LAUNCHER_FAILED


class _Holder:
    def __init__(self, parcel: ZipFile, scratch: str) -> None:
        self._parcel, self._scratch = parcel, scratch
        self._plan = plan = HolderPlan(**json.loads(parcel.read("plan.json")))
        self._spec = json.loads(parcel.read("spec.json"))
        # Taken out, so that no worker inherits them.
        self._index, self._master = int(os.environ.pop("RANK")), os.environ.pop("MASTER_ADDR")
        self._address, self._last_words = (
            os.environ.pop("GLAUNCH_OWN_ADDR"),
            os.environ.pop("GLAUNCH_LAST_WORDS", ""),
        )
        self._control_plane = os.environ.pop("GLAUNCH_CONTROL_PLANE", "")
        self._run = f"{plan.base}/{self._spec['run_id']}"
        self._node = f"{self._run}/node-{self._index}"
        self._state, self._code = "waiting", SIGNAL_BASE + signal.SIGTERM
        self._launcher: subprocess.Popen[bytes] | None = None
        self._log = container_log.ContainerLog(f"{self._node}/record", self._index)
        self._clients: list[socket.socket] = []
        self._released_at: float | None = None
        self._is_stopping = self._is_abandoned = self._is_displaced = False
        self._heard_at = self._attended_at = time.monotonic()
        self._probed_at = self._heard_at - _BETWEEN_PROBES
        self._was_control_plane_up = False

    def run(self) -> int:
        self._make_folders()
        signal.signal(signal.SIGTERM, self._displace)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
        for number in (signal.SIGUSR1, signal.SIGUSR2):
            signal.signal(number, lambda number, frame: self._signal(number))
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(f"{self._scratch}/{SOCKET}")
            listener.listen()
            container_log.say_started(self._index)
            if ended := self._outcome_of(self._index) or self._outcome_of(0):
                self._state, self._code = (
                    "ended",
                    ended["exit_code"],
                )  # It replaces a node of a job that is over.
            elif not (self._plan.is_attached or self._is_displaced):
                self._start()
            while not self._may_leave():
                self._serve(listener)
                self._reap()
                self._watch_client()
        self._log.finish()
        if self._state == "displaced":
            return REPLACE_CODE
        container_log.say_ended(self._index, self._code, self._outcome_of(self._index), self._last_words)
        return LAUNCHER_FAILED if self._is_abandoned else 1 if self._code == REPLACE_CODE else self._code

    def _make_folders(self) -> None:
        """A container may run as a user that its image does not know."""
        home = os.path.expanduser("~")
        if home in ("/", "/tmp", "~") or not os.access(home, os.W_OK):
            os.environ["HOME"] = f"{self._scratch}/home"
        os.environ.setdefault("USER", "glaunch")
        os.environ.setdefault(
            "TMPDIR", f"{self._scratch}/tmp"
        )  # What is left in /tmp then counts as a result.
        for name in ("home", "tmp"):
            os.makedirs(f"{self._scratch}/{name}", exist_ok=True)
        os.makedirs(self._run, 0o700, exist_ok=True)
        os.makedirs(f"{self._node}/record/nodes/{self._index}", 0o700, exist_ok=True)

    def _start(self) -> None:
        if "code.tar.gz" in self._parcel.namelist():
            folders.place_project(f"{self._run}/project", self._parcel.read("code.tar.gz"))
        if self._index == 0:
            folders.write_address(self._run, self._address)
        os.makedirs(workdir := f"{self._run}/project/code/{self._plan.workdir}", exist_ok=True)
        open(f"{self._node}/pid", "w").close()  # Its time tells which files are the job's.
        with open(f"{self._node}/record/nodes/{self._index}/messages.log", "ab") as messages:
            self._launcher = subprocess.Popen(
                [sys.executable, f"{self._scratch}/runtime", "--run-order", "-"],
                cwd=workdir,
                stdin=subprocess.PIPE,
                stdout=messages,
                stderr=messages,
                start_new_session=True,
            )
        assert self._launcher.stdin is not None
        with suppress(BrokenPipeError), self._launcher.stdin as pipe:
            pipe.write(json.dumps(self._job_spec()).encode())
        self._state = "running"
        self._log.start()

    def _job_spec(self) -> dict[str, Any]:
        plan, settings, master = self._plan, dict(self._spec["settings"]), self._master
        with suppress(OSError), open(folders.address_file(self._run)) as file:
            master = file.read()
        fewest, most = settings["nnodes"]
        if fewest < most or settings.get("rdzv_backend", "static") != "static":
            settings.setdefault("local_addr", self._address)
        cluster = {
            "name": plan.title,
            "nodes": plan.nodes,
            "node_rank": self._index,
            "master_addr": master,
            "master_port": plan.port,
            "job_id": self._spec["run_id"],
            "replaces_nodes": True,
            "task": None,
        }
        container = [f"{self._scratch}/displaced", folders.address_file(self._run)]
        own = {
            "settings": settings,
            "cluster": cluster,
            "record": f"{self._node}/record",
            "container": container,
        }
        return {**self._spec, **own}

    def _serve(self, listener: socket.socket) -> None:
        for ready in select.select([listener, *self._clients], [], [], _TICK)[0]:
            if ready is listener:
                self._clients.append(listener.accept()[0])
                continue
            word = b""
            with suppress(OSError):
                word = ready.recv(100).strip()
            if not word:
                self._clients.remove(ready)
                ready.close()
                continue
            self._obey(word)
            self._reap()
            with suppress(OSError):
                ready.sendall(json.dumps({"state": self._state, "home": os.environ["HOME"]}).encode() + b"\n")

    def _obey(self, word: bytes) -> None:
        if word == b"start" and self._state == "waiting":
            self._start()
        elif word == b"stop":
            self._stop()
        elif word == b"release":
            self._released_at = time.monotonic()

    def _stop(self) -> None:
        if not (self._is_stopping or self._is_displaced):
            self._is_stopping = True
            self._state = "ended" if self._state == "waiting" else self._state
            self._signal(signal.SIGTERM)

    def _displace(self, number: int, frame: object) -> None:
        if not self._is_stopping and not self._is_displaced and self._state in ("waiting", "running"):
            open(f"{self._scratch}/displaced", "w").close()
            self._state = "displaced" if self._state == "waiting" else self._state
            self._signal(signal.SIGTERM)
        self._is_displaced = True

    def _signal(self, number: int) -> None:
        if self._launcher and self._state == "running":
            os.kill(self._launcher.pid, number)

    def _reap(self) -> None:
        """Also orphans, whose parent this process becomes."""
        with suppress(ChildProcessError):
            while (child := os.waitpid(-1, os.WNOHANG))[0]:
                if self._launcher and child[0] == self._launcher.pid:
                    self._launcher.returncode = code = os.waitstatus_to_exitcode(child[1])
                    self._code = code if code >= 0 else SIGNAL_BASE - code
                    is_over = self._is_stopping or not self._is_displaced or self._outcome_of(self._index)
                    self._state = "ended" if is_over else "displaced"

    def _watch_client(self) -> None:
        now, plan = time.monotonic(), self._plan
        if not plan.is_attached:
            return
        if self._clients:
            self._heard_at = self._attended_at = now
        if now - self._probed_at > _BETWEEN_PROBES and not (self._clients and self._was_control_plane_up):
            self._probed_at = now
            # No client can come while the way to it is down.
            if not self._is_control_plane_up() and self._was_control_plane_up:
                self._attended_at = min(now, self._heard_at + plan.outage_limit)
        if (
            now - self._attended_at > plan.lease
            and not self._is_stopping
            and self._state in ("waiting", "running")
        ):
            self._is_abandoned = True
            self._log.note(f"no glaunch has followed this job for {plan.lease:g} s, so it is stopped.")
            self._stop()

    def _is_control_plane_up(self) -> bool:
        host, _, port = self._control_plane.rpartition(":")
        with suppress(OSError, ValueError), socket.create_connection((host, int(port)), 1):
            self._was_control_plane_up = True
            return True
        return False

    def _may_leave(self) -> bool:
        plan = self._plan
        if self._state in ("waiting", "running"):
            return False
        if self._released_at:  # An agent that is killed with the container can hold up its runtime.
            return not self._clients or time.monotonic() - self._released_at > _TIME_TO_HANG_UP
        if self._clients:
            return False
        if not (plan.is_attached and self._launcher):
            return (
                not plan.is_attached
                or self._is_stopping
                or self._is_displaced
                or self._is_overdue(plan.lease)
            )
        # Without a volume the results are here alone, so they are given a second lease.
        return self._is_overdue(
            _TIME_TO_COME_BACK if self._is_displaced else plan.lease * (2 - plan.has_volume)
        )

    def _is_overdue(self, seconds: float) -> bool:
        return time.monotonic() - self._attended_at > seconds

    def _outcome_of(self, index: int) -> dict[str, Any] | None:
        document = node_records.document(f"{self._run}/node-{index}/record/nodes/{index}")
        return document and document["outcome"]
