"""One container of a run, and the thread that copies its record."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress

from glaunch import messages
from glaunch.errors import GlaunchError
from glaunch.remote.shell.base import Shell
from glaunch.remote.shell.connection import LinkError
from glaunch.remote.shell.node import LONGEST_POLL, ShellNode
from glaunch.runs.run import Run

_QUIET_RETRIES = 5.0
"""Proxies cut links now and then, which is no news."""


class ContainerNode(ShellNode):
    def __init__(self, run: Run, index: int, host: Shell, lease: float, holder: str | None = None) -> None:
        """`holder` is its socket there. A visitor has none."""
        super().__init__(run, index, host, lambda host: False)
        self.link_timeout = self._patience = min(self.link_timeout, max(lease / 2, 5))
        self._retry_time = lease
        self._hello |= {"keeps_alive": True, "holder": holder}
        self.incarnation = ""
        self.master: str | None = None
        """Node 0's address, which the thread passes on."""
        self.is_busy = False
        """Whether the thread runs."""
        self.lost_at: float | None = None
        self._has_warned = False

    @property
    def state(self) -> str | None:
        """Its holder's."""
        return self.about.get("state")

    def tend(self, prepare: Callable[["ContainerNode"], None], news: threading.Event) -> None:
        """In a thread, until the launcher has ended. `prepare` is called while the holder waits."""
        self.is_busy = True
        threading.Thread(target=self._tend, args=(prepare, news), daemon=True).start()

    def release(self) -> None:
        """Let the container end. One that does not hear it ends when its lease does."""
        with suppress(GlaunchError):
            if not (self.lost_at or self.problem):
                self.connection.ask("tell_holder", word="release")
        self.close(is_farewell=True)

    def halt(self) -> None:
        if self.is_busy:
            self.abort()
            while self.is_busy:
                time.sleep(0.005)
            self.start_over()

    def _tend(self, prepare: Callable[["ContainerNode"], None], news: threading.Event) -> None:
        told = None
        try:
            while self.is_alive is not False and not self.is_aborted:
                try:
                    connection = self.connection
                    if (master := self.master) != told and self.index:
                        connection.ask("place_address", address=master)
                        told = master
                    if self.state == "waiting" and not self.is_to_stop:
                        prepare(self)
                    if self.state == "waiting" and not self.is_to_stop:
                        self.about.update(connection.ask("tell_holder", word="state"))
                        time.sleep(0.1)
                    else:
                        self.sync(LONGEST_POLL)
                    self.lost_at, self._has_warned = None, False
                except GlaunchError as error:
                    # A refusal of one who has been let in before passes, as after a restart of the API server.
                    if not (isinstance(error, LinkError) or (self.about and self._connection is None)):
                        raise
                    self._bear(error)
                news.set()
        except GlaunchError as error:
            self.problem = error
        finally:
            self.is_busy = False
            news.set()

    def _bear(self, error: GlaunchError) -> None:
        self.close()
        self.lost_at = self.lost_at or time.monotonic()
        silence = time.monotonic() - self.lost_at
        if silence > _QUIET_RETRIES and not (self._has_warned or self.is_aborted):
            self._has_warned = True
            messages.warn(f"{error} Trying again.")
        resume = time.monotonic() + min(0.1 + silence / 4, 3)
        while time.monotonic() < resume and not self.is_aborted:
            time.sleep(0.02)
