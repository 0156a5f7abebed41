"""What the client and a container's holder agree on."""

from typing import NamedTuple

from glaunch.errors import LAUNCHER_FAILED, TIMED_OUT

SOCKET = "holder.sock"
"""In the scratch folder."""
REPLACE_CODE = 199
"""A holder's exit code when the scheduler has taken its container away."""
GIVE_UP_CODES = (TIMED_OUT, LAUNCHER_FAILED, 128, 137)
"""After these, nodes that are still to come would wait for nobody. A runtime gives 128 if it cannot start Python."""


class HolderPlan(NamedTuple):
    title: str
    nodes: int
    port: int
    base: str
    """Where runs are unpacked."""
    workdir: str
    has_volume: bool
    is_attached: bool
    """Whether the client starts the job, and the job ends without one."""
    lease: float
    outage_limit: float
