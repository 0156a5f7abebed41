"""Keeping secrets out of a job's request, which everyone in the queue can read, and out of what is printed."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import glaunch
from glaunch import looks_secret
from glaunch_plugins.aihc.models import Json, objects, text
from glaunch_plugins.aihc.settings import Settings

MASK = "***"
CARRIER_PREFIX = "GLAUNCH_POD_"
"""Of the variables that carry glaunch and the resolved job to a pod."""

_URL_LOGIN = re.compile(r"(?<=://)[^/\s]+@")


def secrets_among(variables: Mapping[str, str], words: Sequence[str] = ()) -> dict[str, str]:
    """The values that look secret, by the name of their variable or flag."""
    found = {name: value for name, value in variables.items() if looks_secret(name)}
    for word, following in zip(words, [*words[1:], ""], strict=False):
        name, equals, value = word.partition("=")
        if (equals or name.startswith("-")) and " " not in name and looks_secret(name):
            found[name] = value if equals else "" if following.startswith("--") else following
    for name, value in (*variables.items(), *(("a URL's login", word) for word in words)):
        if login := _URL_LOGIN.search(value):
            found.setdefault(name, login[0][:-1])
    return {name: value for name, value in found.items() if value}


def refuse_unless_allowed(names: Iterable[str], settings: Settings) -> None:
    if (listed := ", ".join(names)) and not settings.send_secrets:
        raise glaunch.UsageError(
            f"{listed} would be readable by everyone in the queue, as a job's variables and command are. Keep "
            "secrets in a file on a data source, or send them anyway with --set aihc.send_secrets=true."
        )


def refuse_account_secrets(content: object, secrets: Iterable[str]) -> None:
    written = json.dumps(content)
    if any(json.dumps(secret)[1:-1] in written for secret in secrets):
        raise glaunch.UsageError(
            "the job holds the secret key or token that signs its request, and glaunch never sends that. Give the "
            "job keys of its own."
        )


def check_request(body: Json, settings: Settings, account_secrets: Iterable[str]) -> None:
    """For a body that the user wrote. Some kinds of job have a spec for each role."""
    refuse_account_secrets(body, account_secrets)
    specs = [
        spec for outer in objects(body.get("jobSpec")) for spec in (outer, *objects(list(outer.values())))
    ]
    variables = {
        text(item, "name"): text(item, "value") for spec in specs for item in objects(spec.get("envs"))
    }
    refuse_unless_allowed(secrets_among(variables, text(body, "command").split()), settings)


def for_display(value: Any) -> Any:
    """JSON data without its secrets, and without the bulk of what glaunch puts into a job's variables."""
    if isinstance(value, list | tuple):
        return list(map(for_display, value))
    if not isinstance(value, Mapping):
        return _URL_LOGIN.sub(f"{MASK}@", value) if isinstance(value, str) else value
    shown = {key: MASK if key == "password" and item else for_display(item) for key, item in value.items()}
    if isinstance(command := shown.get("command"), str):
        for secret in secrets_among({}, command.split()).values():
            shown["command"] = shown["command"].replace(secret, MASK)
    if (name := text(value, "name")).startswith(CARRIER_PREFIX) and "value" in value:
        shown["value"] = f"({len(text(value, 'value'))} characters)"
    elif value.get("value") and looks_secret(name or text(value, "key")):
        shown["value"] = MASK
    return shown
