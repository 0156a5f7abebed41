"""The fork server, for the modules of `--preload` or for those that the first attempt imports."""

import os
from collections.abc import Callable

from glaunch import messages
from glaunch.config.job import NO_PRELOAD, Job
from glaunch.placement.threads import thread_variables
from glaunch.plan.command import runs_directly
from glaunch.plan.environment import RESERVED
from glaunch.plan.model import Plan
from glaunch.plan.profiling import with_startup_folder
from glaunch.process.event_loop import EventLoop
from glaunch.process.reaper_client import ReaperClient

_QUIET = 2.0
"""So long after a worker's last import, its start-up is taken to be over."""


class Preloading:
    """A learned list that cannot be shared is cut down, and then dropped, with no warning."""

    def __init__(self, job: Job, reaper: ReaperClient, loop: EventLoop) -> None:
        self._job, self._reaper, self._loop = job, reaper, loop
        self._may_restart = job.max_restarts > 0 or job.nnodes[0] < job.nnodes[1]
        self.is_learning = self._may_restart and not (job.preload or runs_directly(job))
        self.modules: list[str] = []
        """Those that have been learned."""
        self._served: list[str] = []
        self._plan: Plan | None = None
        self._cancel: Callable[[], object] = lambda: None
        reaper.on_unforkable = self._give_up

    def begin(self, plan: Plan) -> None:
        """It goes on while the nodes meet."""
        self._plan = plan
        if self._job.preload and self._job.preload != NO_PRELOAD:
            if runs_directly(self._job):
                self._give_up("it needs a Python script or module")
            else:
                self._start(list(self._job.preload))

    def learn(self, *modules: str) -> None:
        if self.is_learning and (new := [name for name in modules if name not in self.modules]):
            self.modules += new
            self._cancel()
            self._cancel = self._loop.after(_QUIET, self._catch_up)

    def prepare(self) -> None:
        """Before a restart. What the first attempt has not imported is never learned."""
        self._cancel()
        if not self._served:
            self._catch_up()
        self.is_learning &= not self.modules
        self._reaper.hurry()

    def _catch_up(self) -> None:
        if "torch" not in self.modules or self.modules == self._served:
            return
        if self._reaper.is_preloading:
            self._cancel = self._loop.after(_QUIET, self._catch_up)
        else:
            self._start(list(self.modules))

    def _give_up(self, why: str) -> None:
        if self._job.preload:
            messages.warn(f"--preload is off: {why.rstrip('.')}. Workers start in the ordinary way.")
            return
        messages.trace(f"{', '.join(self._served)} cannot be imported ahead: {why}")
        self.is_learning = False
        self._cancel()
        # What the script imports before torch may have to come first.
        fewer = self._served[: self._served.index("torch") + 1]
        fewer += [name for name in self._served[len(fewer) :] if name.startswith("torch.")]
        if fewer != self._served:
            self._start(fewer)

    def _start(self, modules: list[str]) -> None:
        assert self._plan is not None
        self._served, is_learned = modules, not self._job.preload
        _start_server(
            self._plan, self._reaper, self._loop, modules, self._may_restart and not is_learned, is_learned
        )


def _start_server(
    plan: Plan, reaper: ReaperClient, loop: EventLoop, modules: list[str], may_restart: bool, is_learned: bool
) -> None:
    first = plan.workers[0]
    # A forked worker is told its thread count anew, so that is no reason not to fork.
    counts = thread_variables(1, 1, {}).keys()
    differing = {name for w in plan.workers for name in w.env if w.env[name] != first.env.get(name)} - counts
    personal = RESERVED | differing
    shared = {
        name: value
        for name, value in first.env.items()
        if name not in personal and name != "_GLAUNCH_PROFILE"
    }
    shared["PYTHONPATH"] = with_startup_folder({**os.environ, **shared})
    output, theirs = os.pipe()

    def pass_on() -> None:
        if data := os.read(output, 1 << 16):
            (messages.trace if is_learned else messages.verbatim)(data.decode(errors="replace"))
        else:
            loop.forget(output)
            os.close(output)

    loop.listen(output, pass_on)
    reaper.preload(
        theirs,
        argv=first.argv,
        env=shared,
        modules=modules,
        is_learned=is_learned,
        personal=sorted(personal),
        may_restart=may_restart,
    )
    os.close(theirs)
