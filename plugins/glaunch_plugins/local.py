"""Run the job on this machine."""

import glaunch


class LocalProvider(glaunch.Provider):
    name = "local"

    def prepare(self, launch: glaunch.Launch) -> glaunch.Request:
        return glaunch.Request(plan=launch.plan_here())

    def submit(self, launch: glaunch.Launch, request: glaunch.Request) -> glaunch.Outcome:
        assert request.plan is not None
        return launch.run_here(request.plan)


@glaunch.hookimpl
def glaunch_provider() -> glaunch.Provider:
    return LocalProvider()
