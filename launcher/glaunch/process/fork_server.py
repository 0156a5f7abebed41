"""The reaper's side of `--preload`'s fork server."""

import os
import socket
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from glaunch.process.channel import Channel
from glaunch.process.spawn import Spawner
from glaunch.system import linux

_BOOT = (
    "import sys; probe = sys.modules['_glaunch_probe']; "
    "probe.load('fork_server').Server(int(sys.argv[1]), probe).serve()"
)
_DEADLINE = 120
_DIED = "the fork server has died"


class ForkServer:
    def __init__(self, spawner: Spawner, request: dict[str, Any], keep: Callable[[int], int]) -> None:
        ours, theirs = socket.socketpair()
        ours = socket.socket(fileno=keep(ours.detach()))
        ours.settimeout(_DEADLINE)
        self.channel = Channel(ours)
        room = " " * (sum(len(os.fsencode(word)) + 1 for word in request["argv"]) + 64)
        argv = [
            request["argv"][0],
            "-u",
            "-c",
            _BOOT,
            str(theirs.fileno()),
            "glaunch-fork-server",
            room[:100_000],
        ]
        with theirs:
            self.pid = spawner.spawn(
                argv, request["env"], request["fds"] * 2, has_input=True, kept=[theirs.fileno()]
            )
        self._tripwires = list(map(keep, linux.kill_group_on_close(self.pid)))
        self.channel.send(
            "settings",
            **{key: request[key] for key in ("argv", "modules", "personal", "may_restart", "is_learned")},
        )

    def answer(self) -> dict[str, Any]:
        with suppress(TimeoutError):
            return self.channel.receive() or {"problem": _DIED}
        return {"problem": "the fork server does not answer"}

    def fork(self, request: dict[str, Any]) -> dict[str, Any]:
        """The worker's `pid`, or the `problem`."""
        self.channel.send(
            "fork", request["fds"], **{k: v for k, v in request.items() if k not in ("kind", "fds")}
        )
        return self.answer()

    def hurry(self) -> None:
        """It may be importing at idle priority."""
        with suppress(OSError):
            if os.sched_getscheduler(self.pid) == os.SCHED_IDLE:
                os.sched_setscheduler(self.pid, os.SCHED_OTHER, os.sched_param(0))

    def close(self) -> None:
        """The kernel then kills it."""
        self.channel.close()
        while self._tripwires:
            os.close(self._tripwires.pop())
