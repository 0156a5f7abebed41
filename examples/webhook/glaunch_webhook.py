"""Post a run's events as JSON to `WEBHOOK_URL`, which is a secret and so no setting. Slack shows the `text`."""

import json
import os
import urllib.request
from dataclasses import asdict, dataclass

import glaunch


@dataclass(frozen=True)
class Settings:
    events: tuple[str, ...] = ("failure", "hang", "end")


@glaunch.hookimpl
def glaunch_settings() -> type:
    return Settings


@glaunch.hookimpl
def glaunch_event(event: glaunch.Event, settings: Settings) -> None:
    if event.kind in settings.events and (url := os.environ.get("WEBHOOK_URL")):
        # Slack reads these three as markup, and the message holds whatever the script raised.
        text = f"{event.name or event.run_id}: {event.message}"
        text = text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
        body = json.dumps({"text": text, **asdict(event)}).encode()
        request = urllib.request.Request(url, body, {"Content-Type": "application/json"})
        urllib.request.urlopen(request, timeout=5).close()
