"""One host of a run: its connection, and the copy of its record."""

import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import groupby
from typing import IO

from glaunch import messages
from glaunch.errors import GlaunchError, reason
from glaunch.remote.agent.folders import walk
from glaunch.remote.connection import Connection, Frame, LinkError
from glaunch.remote.fetching import Fetch
from glaunch.remote.ssh_host import SshHost
from glaunch.runs import parts
from glaunch.runs.run import Run, stored

_LONGEST_POLL = 0.5


class SshNode:
    """One thread uses it at a time. Others may set its flags, and call `abort`."""

    def __init__(self, run: Run, index: int, host: SshHost, is_down: Callable[[SshHost], bool]) -> None:
        self.index, self.host, self._run, self._is_down = index, host, run, is_down
        settings = stored(run)["settings"]
        self.link_timeout = link_timeout(settings["node_timeout"])
        self._patience: float = settings["join_timeout"]
        self._connection: Connection | None = None
        self.about: Frame = {}
        """What the host says of itself."""
        self.is_alive: bool | None = None
        """Whether its launcher runs. `None` until it has been asked."""
        self.problem: GlaunchError | None = None
        self.is_to_stop = self.is_aborted = self.is_on_lifeline = False

    @property
    def connection(self) -> Connection:
        if self._connection is None:
            self._connection = Connection(self.host, self.link_timeout)
            try:
                if self.is_aborted:
                    raise LinkError(f"gave up on {self.host}.")
                self._connection.greet(
                    self._patience, run_id=self._run.id, index=self.index, sizes=self._sizes()
                )
                self.about = self._connection.ask("describe")
            except GlaunchError:
                self.close()
                raise
        return self._connection

    @property
    def record(self) -> dict[str, object] | None:
        return parts.document(f"{self._run.folder}/nodes/{self.index}")

    def sync(self, wait: float = 0) -> None:
        stop = self.is_to_stop
        # While the job hangs on this connection, the agent must notice the client's silence soon.
        timeout = self.link_timeout if self.is_on_lifeline else self._patience
        try:
            for frame, data in self.connection.stream("sync", wait=wait, stop=stop, timeout=timeout):
                if frame["kind"] == "done":
                    self.is_alive = frame["is_alive"]
                else:
                    self._store(frame, data)
            if not self.is_alive and self.is_on_lifeline:
                self.is_on_lifeline = False
                self.connection.ask("describe", timeout=86400)  # The other hosts may take long.
        except LinkError:
            self.close()
            raise

    def keep_in_sync(self, halt: threading.Event, news: threading.Event) -> None:
        """Until the node's launcher has ended. A job that outlives the link is waited for, and connected to again."""
        lost_at = None
        while self.is_alive is not False and not halt.is_set():
            try:
                self.sync(_LONGEST_POLL)
                lost_at = None
            except LinkError as error:
                if (
                    self.is_on_lifeline
                    or self.is_aborted
                    or self.is_alive is None
                    or self._is_down(self.host)
                ):
                    raise
                if lost_at is None:
                    lost_at = time.monotonic()
                    messages.warn(f"{error} The job goes on; trying again for up to {self._patience:g} s.")
                elif time.monotonic() - lost_at > self._patience:
                    raise
                halt.wait(min(0.2 + (time.monotonic() - lost_at) / 4, 5))
            finally:
                news.set()

    def send_results(self, paths: list[str], fetch: Fetch) -> None:
        def write(frames: Iterator[tuple[Frame, bytes]], file: IO[bytes]) -> int:
            for frame, data in frames:
                file.write(data)
                if frame["kind"] == "end" and not frame["problem"]:
                    return int(frame["mode"])
            raise OSError(0, frame.get("problem") or "it was cut short")

        try:
            answer = self.connection.stream("send_files", paths=paths)
            wanted = set(paths)
            for path, frames in groupby(answer, key=lambda pair: pair[0].get("path")):
                if path in wanted:
                    wanted.remove(path)
                    fetch.store(self.index, path, partial(write, frames))
        except GlaunchError as error:
            self.close()
            fetch.fetched.problems.append(str(error))

    def abort(self) -> None:
        self.is_aborted = True
        if connection := self._connection:
            connection.abort()

    def start_over(self) -> None:
        """After `abort`, or a request that was cut short. The next request connects again."""
        self.close()
        self.is_aborted, self.problem = False, None

    def close(self) -> None:
        if connection := self._connection:
            self._connection = None
            connection.close()

    def _sizes(self) -> dict[str, int]:
        own = f"nodes/{self.index}"
        return {f"{own}/{path}": status.st_size for path, status in walk(f"{self._run.folder}/{own}")}

    def _store(self, frame: Frame, data: bytes) -> None:
        path = frame["path"]
        if not path.startswith((f"nodes/{self.index}/", "profile/")) or os.path.normpath(path) != path:
            raise LinkError(f"{self.host} sent a file that is no part of its record.")
        target = f"{self._run.folder}/{path}"
        try:
            if frame["kind"] == "gone":
                with suppress(FileNotFoundError):
                    os.unlink(target)
                return
            os.makedirs(os.path.dirname(target), 0o700, exist_ok=True)
            # Written in place, so that two commands that copy the same log do not repeat it.
            written = f"{target}.{os.getpid()}.partial" if frame["is_whole"] else target
            with open(os.open(written, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
                file.seek(frame["offset"])
                file.write(data)
                if not path.endswith(".log"):
                    file.truncate()
            os.replace(written, target)
        except OSError as error:
            if self.problem is None:
                self.problem = GlaunchError(
                    f"cannot copy the logs of {self.host} to {target}: {reason(error)}."
                )
                messages.warn(f"{self.problem} The job goes on.")


def link_timeout(node_timeout: float) -> float:
    """A client's link, often a laptop's, is given longer than the links between nodes."""
    return 3 * node_timeout
