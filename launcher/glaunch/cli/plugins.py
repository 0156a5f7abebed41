"""`glaunch plugins`."""

import dataclasses
from typing import Any

import click

from glaunch.cli.printing import print_json, print_table
from glaunch.cli.run_access import json_option
from glaunch.config.layer import Given, Layer
from glaunch.config.resolve import resolve
from glaunch.errors import GlaunchError
from glaunch.masking import masked
from glaunch.registry.registry import Registry
from glaunch.registry.settings import plain
from glaunch.registry.source import Source


@click.command()
@click.option("-p", "--plugin", "requests", metavar="PLUGIN", multiple=True, help="As for a launch.")
@json_option
def plugins(requests: tuple[str, ...], as_json: bool) -> None:
    """List the plugins, with their hooks and settings."""
    flags = Layer()
    flags.add(Given(requests, "--plugin", "--plugin"))
    registry = Registry(resolve(flags).job.plugin)
    found = [_describe(registry, source) for source in registry.sources]
    if as_json:
        print_json({"format": 1, "plugins": found})
        return
    print_table(("PLUGIN", "FROM", "HOOKS", "SETTINGS", "STATE"), map(_row, found))


def _describe(registry: Registry, source: Source) -> dict[str, Any]:
    schema = error = None
    if source in registry.enabled:
        try:
            schema = registry.schema(source) if registry.load(source) else None
            error = registry.failures.get(source)
        except GlaunchError as problem:
            error = str(problem)
    return {
        "name": source.name,
        "kind": source.kind or None,
        "target": source.target,
        "distribution": source.distribution or None,
        "version": source.version or None,
        "enabled": source in registry.enabled,
        "hooks": registry.hooks_of(source),
        "settings": [_setting(field) for field in dataclasses.fields(schema)] if schema else [],
        "error": error,
    }


def _setting(field: dataclasses.Field[Any]) -> dict[str, Any]:
    default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
    required = default is dataclasses.MISSING
    return {
        "name": field.name,
        "type": field.type.__name__ if type(field.type) is type else str(field.type),
        "required": required,
        "default": None if required else masked(field.name, plain(default)),
    }


def _row(plugin: dict[str, Any]) -> tuple[object, ...]:
    state = "loaded when needed" if plugin["kind"] else "loaded on every run"
    return (
        plugin["name"],
        f"{plugin['distribution']} {plugin['version']}" if plugin["distribution"] else plugin["target"],
        ", ".join(hook.removeprefix("glaunch_") for hook in plugin["hooks"] if hook != "glaunch_settings")
        or None,
        ", ".join(setting["name"] for setting in plugin["settings"]) or None,
        f"broken: {plugin['error']}" if plugin["error"] else state if plugin["enabled"] else "turned off",
    )
