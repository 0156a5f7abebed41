"""Loading every plugin, also those that this job would not."""

from collections.abc import Iterator
from contextlib import suppress

from glaunch import messages
from glaunch.config.resolve import Resolved
from glaunch.errors import GlaunchError
from glaunch.messages import counted
from glaunch.plan.model import Plan
from glaunch.provider import Check
from glaunch.registry.registry import Registry
from glaunch.supervise.health import HealthChecks


def plugin_checks(resolved: Resolved) -> Iterator[Check]:
    """A fault is a warning here. If it stops this job, the launch's own check says so."""
    registry = Registry(resolved.job.plugin, resolved.merged.plugins)
    found = []
    for source in registry.enabled:
        try:
            if not registry.load(source):
                message = f"the plugin {source} cannot be imported: {registry.failures[source].rstrip('.')}."
                fix = f"Repair or uninstall it, or turn it off with -p no:{source.name}."
                found.append(Check("plugins", "warning", message, fix))
            elif source.name in resolved.merged.plugins:
                registry.settings(source)
        except GlaunchError as error:
            found.append(Check("plugins", "warning", str(error)))
    names = {source.name for source in registry.enabled}
    yield from dict.fromkeys(found) or [Check("plugins", "ok", f"{counted(len(names), 'plugin')} loaded")]


def health_checks(resolved: Resolved, plan: Plan | None) -> Iterator[Check]:
    """Those that a node with spares runs before each attempt."""
    devices = [worker.device for worker in plan.workers if worker.device] if plan else []
    found: list[Check] = []
    with suppress(GlaunchError), messages.routed_to(lambda text: None):  # The plugins' check has told of it.
        (registry := Registry(resolved.job.plugin, resolved.merged.plugins)).load_general()
        found += HealthChecks(resolved.job, registry, devices)
    yield from found
