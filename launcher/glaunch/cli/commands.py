"""The subcommands, put together for click."""

from collections.abc import Sequence

import click

from glaunch.cli import (
    analyze,
    completion,
    config,
    fetch,
    host,
    logs,
    pin,
    plugins,
    profile,
    rm,
    runs,
    show,
    stacks,
    stop,
    top,
)
from glaunch.errors import UsageError, suggestion

SUBCOMMANDS = (
    completion.launch_stand_in("launch"),
    runs.runs,
    show.show,
    logs.logs,
    top.top,
    stacks.stacks,
    profile.profile,
    stop.stop,
    stop.wait,
    completion.launch_stand_in("rerun"),
    fetch.fetch,
    pin.pin,
    rm.rm,
    analyze.analyze,
    analyze.compare,
    host.host,
    completion.launch_stand_in("config"),
    completion.launch_stand_in("doctor"),
    plugins.plugins,
    completion.completion,
)


def run_command(words: list[str]) -> int:
    if words[:1] == ["config"]:
        # It takes the command line of a launch, which click cannot parse.
        config.config(words[1:])
        return 0
    if words[:1] == ["rerun"]:
        from glaunch.cli.rerun import rerun

        return rerun(words[1:])
    if words[:1] == ["doctor"]:
        from glaunch.cli.doctor import doctor

        return doctor(words[1:])
    return run_click(SUBCOMMANDS, words)


def run_click(commands: Sequence[click.Command], words: list[str]) -> int:
    root = completion.Root("glaunch", commands, context_settings={"help_option_names": ["-h", "--help"]})
    try:
        return int(root.main(words, "glaunch", "_GLAUNCH_COMPLETE", standalone_mode=False) or 0)
    except click.NoSuchOption as error:
        known = (
            [name for option in error.ctx.command.get_params(error.ctx) for name in option.opts]
            if error.ctx
            else []
        )
        advice = suggestion(error.option_name, known, f"See glaunch {words[0]} --help.")
        raise UsageError(f"unknown flag {error.option_name}. {advice}") from None
    except click.ClickException as error:
        if type(error).__name__ == "NoArgsIsHelpError":  # Before click 8.2 it is no exception.
            print(error.format_message())
            return 0
        problem = " ".join(error.format_message().split()).rstrip(".")
        raise UsageError(f"{problem[:1].lower()}{problem[1:]}. See glaunch {words[0]} --help.") from None
    except click.Abort:
        raise KeyboardInterrupt from None
