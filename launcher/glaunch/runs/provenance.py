"""What a run was made of."""

import shlex

from glaunch.runs.run import Run, stored


def circumstances(run: Run) -> dict[str, str]:
    """The facts in which two runs may differ, by name."""
    return {"command": shlex.join(stored(run).get("command") or [])}
