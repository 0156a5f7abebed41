"""The probe's thread, in a worker that has imported torch. It runs while the main thread waits in a collective."""

from __future__ import annotations

import _thread
import functools
import json
import os
import select
import signal
import sys
import threading
import time
from collections.abc import Callable
from importlib import import_module
from typing import Any

Guard = sys.modules["_glaunch_probe"].Guard

_FAULTS = {signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL}
"""If blocked, they would kill the worker without a traceback."""
_LONGEST_WAIT_AT_EXIT = 10


def start(torch: Any, line: Any, probe: Any) -> None:
    collectives = probe.load("collectives")
    with Guard(Exception):
        collectives.turn_recorders_on(torch)
    with Guard(Exception):
        reader = collectives.Collectives(torch, probe.load("recorder"), counts_calls=bool(line.interval))
        watcher = _ProbeThread(torch, reader, line, probe)
        line.before_failing, line.before_leaving = watcher.tell_last_calls, watcher.stop
        with Guard(Exception):
            watcher.start_measuring()
        _spawn(watcher.run)
        if line.interval:
            import_module("torch.optim.optimizer").register_optimizer_step_post_hook(watcher.on_step)
        watcher.watch_clean_up()
    with Guard(Exception):
        _host_other_ports(sys.modules["torch.distributed.rendezvous"], line.master_port)


def _spawn(run: Callable[[], None]) -> None:
    """Unknown to `threading`, and born with signals blocked, so that it takes none of the script's."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - _FAULTS)
    try:
        _thread.start_new_thread(run, ())
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


class _ProbeThread:
    def __init__(self, torch: Any, collectives: Any, line: Any, probe: Any) -> None:
        self._torch, self._collectives, self._line, self._probe = torch, collectives, line, probe
        self._is_compiling = getattr(getattr(torch, "compiler", None), "is_compiling", bool)
        self._frames = probe.load("frames")
        self._has_stepped = False
        self._steps = 0
        self._progress = collectives.progress()
        self._meter: Any = None
        self._working, self._is_stopping = _thread.allocate_lock(), False
        self._chores: list[list[Any]] = []
        """Each is when it is due, what to do, and what gives the pause after it."""
        if line.interval:
            self._repeat(self._tell_of_progress, lambda: line.interval)

    def start_measuring(self) -> None:
        if threading.current_thread() is not threading.main_thread():
            return
        clock = self._probe.load("collector").CollectionClock()
        sampler = self._probe.load("sampler").Sampler(_spawn, self._frames.frames_of, clock)
        self._meter = self._probe.load("meter").Meter(self._torch, sampler, clock)
        self._meter.watch()
        self._line.on_beat = self._meter.beat
        self._repeat(sampler.sample, sampler.pause)
        pause = min(max(int(os.environ.get("WORLD_SIZE", "1")) / 128, 1), 8)
        self._repeat(self._report, lambda: max(pause, 2 * sampler.is_sparing))

    def on_step(self, *_: object) -> None:
        self._has_stepped = True
        if not self._is_compiling():  # A count in compiled code would have it compiled again at every step.
            self._steps += 1
            if self._steps == 1:  # It ends the start-up, so it must be told even if the worker then freezes.
                self._line.send("step")

    def run(self) -> None:
        with Guard(Exception):
            questions = select.poll()
            questions.register(self._line.socket.fileno(), select.POLLIN)
            while self._line.is_open and not self._is_stopping:
                chore = min(self._chores, key=lambda one: one[0], default=None)
                if not questions.poll(max(chore[0] - time.monotonic(), 0) * 1000 if chore else None):
                    assert chore is not None
                    with self._working, Guard(Exception):
                        chore[1]()
                    chore[0] = time.monotonic() + chore[2]()
                elif requests := self._line.socket.recv(1 << 16):
                    with self._working:
                        self._obey(requests)
                else:
                    return

    def stop(self) -> None:
        """A thread that comes back from torch while Python shuts down aborts the process."""
        if self._line.is_open:
            self._is_stopping = True
            self._working.acquire(timeout=_LONGEST_WAIT_AT_EXIT)
            self._report(is_last=True)

    def _repeat(self, action: Callable[[], None], pause: Callable[[], float]) -> None:
        self._chores.append([time.monotonic() + pause(), action, pause])

    def _obey(self, requests: bytes) -> None:
        """A line of JSON asks for a profile, and anything else for a snapshot."""
        lines = requests.split(b"\n")
        for line in lines:
            if line.startswith(b"{") and self._meter and not self._meter.window:
                window = self._probe.load("profiling").Window
                self._meter.window = window(self._torch, self._probe.load, **json.loads(line))
        if any(line and not line.startswith(b"{") for line in lines):
            self._send_snapshot()

    def _report(self, *, is_last: bool = False) -> None:
        """If glaunch is not reading, the measurements wait: the script must never block on them."""
        with Guard(Exception):
            room = select.poll()
            room.register(self._line.socket.fileno(), select.POLLOUT)
            if room.poll(0) and ((report := self._meter.report())["step"] or not is_last):
                self._line.send("measured", json.dumps({**report, "is_last": is_last}, separators=(",", ":")))

    def tell_last_calls(self) -> None:
        with Guard(Exception):
            calls = self._collectives.after_failure()
            if calls["groups"]:
                self._line.send("calls", json.dumps(calls))

    def watch_clean_up(self) -> None:
        """`finally: destroy_process_group()` can block for as long as the other ranks wait."""
        distributed = self._torch.distributed
        destroy = distributed.destroy_process_group

        @functools.wraps(destroy)
        def destroy_and_tell(*arguments: Any, **named: Any) -> Any:
            if not isinstance(error := sys.exc_info()[1], Exception):
                return destroy(*arguments, **named)
            self.tell_last_calls()
            self._line.send("cleaning", self._probe.as_json(self._probe.exception_chain(error)))
            try:
                return destroy(*arguments, **named)
            finally:
                self._line.send("cleaning")

        distributed.destroy_process_group = destroy_and_tell

    def _tell_of_progress(self) -> None:
        has_stepped, self._has_stepped = self._has_stepped, False
        if not self._line.is_open:
            return
        before, self._progress = self._progress, self._collectives.progress()
        if has_stepped or self._progress != before:
            self._line.send("step" if has_stepped else "progress")

    def _send_snapshot(self) -> None:
        """What needs no device goes first, in case the rest never comes."""
        main = threading.main_thread().ident or 0
        steps = self._steps if self._line.interval else None
        snapshot = {"frames": self._probe.stack_of(self._frames.frames_of(main)), "steps": steps}
        with Guard(Exception):
            snapshot["handling"] = self._probe.exception_chain(self._frames.exception_handled_by(main))
        for read, is_whole in ((self._collectives.counted, False), (self._collectives.recorded, True)):
            with Guard(Exception):
                if (calls := read())["groups"]:
                    self._line.send("calls", json.dumps(calls))
            self._line.send("snapshot", json.dumps({**snapshot, "is_whole": is_whole}))


def _host_other_ports(rendezvous: Any, master_port: str) -> None:
    """With an agent's store, torch makes every rank a client, even of a port that the script has chosen itself."""
    create, uses_agent = rendezvous._create_c10d_store, rendezvous._torchelastic_use_agent_store

    @functools.wraps(create)
    def create_anywhere(hostname: str, port: int, rank: int, *rest: Any, **more: Any) -> Any:
        if str(port) != master_port and uses_agent():
            rendezvous._torchelastic_use_agent_store = bool
            try:
                return create(hostname, port, rank, *rest, **more)
            except RuntimeError as error:
                if rank or "in use" not in str(error):  # Otherwise something else hosts it.
                    raise
            finally:
                rendezvous._torchelastic_use_agent_store = uses_agent
        return create(hostname, port, rank, *rest, **more)

    rendezvous._create_c10d_store = create_anywhere
