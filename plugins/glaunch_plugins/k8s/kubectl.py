"""Calling the user's `kubectl`, and saying what its failures mean."""

import json
import os
import re
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import glaunch

_TIMEOUT = 30
_NO_RIGHT = r"is forbidden: User|cannot \w+ resource"
# What kubectl says, what to try, and whether it may mend. After none of these has the server acted.
_REFUSALS = (
    (r"Unauthorized|must be logged in|getting credentials|provide credentials|certificate has expired|Please enter",
     "Log in to the cluster again.", True),
    (r"context .*(not exist|not found)|localhost:8080|no configuration|error loading config|Error in configuration",
     "Check KUBECONFIG and k8s.context; kubectl config get-contexts lists the contexts.", False),
    (r"was refused|connection refused|no such host|no route to host|is unreachable|TLS handshake|TooManyRequests",
     "Check that the cluster is up, and your way to it.", True),
    (_NO_RIGHT, "glaunch needs the role edit in the namespace. Check k8s.namespace, or ask for the role.", False),
    (r"\((Forbidden|Invalid|BadRequest|NotFound)\)|is invalid|denied the request|error validating data|x509",
     "Check [plugins.k8s]; --dry-run prints the manifests.", False),
)  # fmt: skip


class Kubectl:
    def __init__(self, place: Mapping[str, Any]) -> None:
        """`place` may have `context`, `namespace` and `_kubeconfig`."""
        self.words = [
            "kubectl",
            *(f"--{key}={place[key]}" for key in ("context", "namespace") if place.get(key)),
        ]
        self.env = dict(os.environ)
        if any(map(os.path.exists, (kubeconfig := place.get("_kubeconfig") or "").split(os.pathsep))):
            self.env["KUBECONFIG"] = kubeconfig

    def run(
        self, *words: str, send: object = None, timeout: float = _TIMEOUT
    ) -> subprocess.CompletedProcess[str]:
        try:
            # In its own session it has no terminal to prompt on, and Ctrl-C does not cut it short unseen.
            return subprocess.run(
                [*self.words, *words],
                input="" if send is None else json.dumps(send),
                env=self.env,
                capture_output=True,
                encoding="utf-8",
                errors="replace",
                timeout=timeout,
                start_new_session=True,
            )
        except OSError as error:
            raise glaunch.ServiceError(
                f"cannot run kubectl: {error.strerror}. Install it, and put it on PATH."
            ) from None
        except subprocess.TimeoutExpired:
            message = f"Kubernetes gave no answer in {timeout:g} s."
            raise glaunch.ServiceError(message, is_transient=True, may_have_acted=True) from None

    def call(self, *words: str, send: object = None, harmless: str = "") -> str:
        """Gives the output. Errors that all hold `harmless` are none."""
        done = self.run(*words, send=send)
        errors = _errors(done.stderr)
        if not done.returncode or (harmless and errors and all(harmless in line for line in errors)):
            return done.stdout
        said = re.sub(
            r'^error: |error when creating "STDIN": ', "", (errors or ["kubectl failed"])[-1]
        ).rstrip(".?")
        for pattern, advice, may_mend in _REFUSALS:
            if re.search(pattern, done.stderr):
                raise glaunch.ServiceError(f"kubectl: {said}. {advice}", is_transient=may_mend)
        raise glaunch.ServiceError(f"kubectl: {said}.", is_transient=True, may_have_acted=True)

    def items(self, kinds: str, *words: str) -> list[Any]:
        try:
            return list(json.loads(self.call("get", kinds, *words, "--output=json"))["items"])
        except ValueError:
            raise glaunch.ServiceError("kubectl's answer was cut short.", is_transient=True) from None

    def shell(self, pod: str, python: str) -> "PodShell":
        prefix = [*self.words, "exec", "--stdin", pod, "--container=glaunch", "--"]
        return PodShell(name=f"pod {pod}", prefix=prefix, has_shell=False, python=[python], kubectl=self)


@dataclass(frozen=True, kw_only=True)
class PodShell(glaunch.CommandShell):
    kubectl: Kubectl

    def environment(self) -> dict[str, str]:
        return self.kubectl.env

    def may_mend(self, errors: str) -> bool:
        return not re.search(_NO_RIGHT, errors)


def _errors(said: str) -> list[str]:
    """Without warnings and the lines of kubectl's own log. The items of a list are joined to its head."""
    lines = re.sub(r"\n\* ", " ", said).splitlines()
    return [line for line in lines if line.strip() and not re.match(r"Warning: |[EWI]\d{4} ", line)]
