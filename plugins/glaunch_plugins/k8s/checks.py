"""What `glaunch doctor` asks the cluster, without making anything."""

from collections.abc import Iterator, Mapping
from typing import Any

import glaunch
from glaunch_plugins.k8s.kubectl import Kubectl
from glaunch_plugins.k8s.settings import Settings

_RIGHTS = (
    *(f"{verb} jobs" for verb in ("create", "list", "patch", "delete")),
    *("create secrets", "create services", "list pods", "list events", "create pods --subresource=exec"),
)


def checks(kubectl: Kubectl, place: Mapping[str, Any], settings: Settings) -> Iterator[glaunch.Check]:
    kubectl.call("get", "--raw=/api")
    where = f"the namespace {place['namespace'] or 'of this pod'}"
    if lacking := [right for right in _RIGHTS if kubectl.run("auth", "can-i", *right.split()).returncode]:
        fix = "Check k8s.namespace, or ask for the role edit there."
        yield glaunch.Check("k8s", "problem", f"In {where}, you may not: {', '.join(lacking)}.", fix)
        return
    yield glaunch.Check("k8s", "ok", f"You may run jobs in {where}.")
    named = [
        *filter(None, [settings.pvc]),
        *settings.volumes,
        *(f"secret/{name}" for name in settings.pull_secrets),
    ]
    for source in dict.fromkeys(name if "/" in name else f"pvc/{name}" for name in named):
        if not kubectl.call("get", source, "--ignore-not-found", "--output=name").strip():
            yield glaunch.Check(
                "k8s", "problem", f"There is no {source} in {where}.", "Create it, or check [plugins.k8s]."
            )
