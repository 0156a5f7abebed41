"""Precedence: from all the sources to one `Job`."""

import os
from collections.abc import Sequence
from typing import Any, NamedTuple

from glaunch.config import files, values
from glaunch.config.job import OPTIONS, WITHOUT_EFFECT, Job
from glaunch.config.layer import Layer, SourcedValue, environment_layer
from glaunch.config.program import how_to_run
from glaunch.errors import suggestion

# These describe one particular script, so they do not carry over to another.
_ABOUT_THE_SCRIPT = ("args", "module", "no_python", "run_path")
NO_ACCELERATE_CONFIG = "none"
_RESTARTS_FOR_A_SPARE = 3


class Resolved(NamedTuple):
    job: Job
    merged: Layer
    """For each setting that was given, the strongest source's value."""
    paths: tuple[str, ...]
    """The config files that were read."""
    preset: SourcedValue | None


def resolve(
    flags: Layer, config: str | None = None, preset: str | None = None, extra_args: Sequence[str] = ()
) -> Resolved:
    config = config or os.environ.get("GLAUNCH_CONFIG")
    project = files.named_file(config) if config else files.project_file()
    found = [file for file in (project, files.user_file()) if file]
    chosen = _chosen_preset(preset, found)
    layers = [flags, environment_layer(os.environ), *_presets(chosen, found), *(file.layer for file in found)]
    _forget_other_scripts(layers)
    if "standalone" in flags.settings and flags.settings["standalone"].read(values.switch):
        for layer in layers[1:]:  # It is the way out of a pod's job, whose variables say otherwise.
            for key in ("nnodes", "node_rank", "master_addr", "master_port", "rdzv_endpoint", "rdzv_id"):
                layer.settings.pop(key, None)
    return Resolved(*complete(layers, extra_args), tuple(file.path for file in found), chosen)


def complete(layers: list[Layer], extra_args: Sequence[str] = ()) -> tuple[Job, Layer]:
    """As `merge_layers`, with what the settings imply. The first layer is the command line."""
    job, merged = merge_layers(layers, extra_args)
    above: list[Layer] = []
    below: list[Layer] = []
    if count := job.gpus or len(job.gpu_ids):
        # The flag beats a file's number of workers.
        is_flag = bool(layers[0].settings.keys() & {"gpus", "gpu_ids"})
        if is_flag or "nproc_per_node" not in merged.settings:
            below.append(Layer.of("--gpus", {"nproc_per_node": count}))
    if job.spares and "max_restarts" not in merged.settings:
        below.append(Layer.of("--spares", {"max_restarts": _RESTARTS_FOR_A_SPARE * (job.spares + 1)}))
    if job.env_file:
        from glaunch.config.env_file import env_file_layer

        below += map(env_file_layer, reversed(job.env_file))
    if layers[0].accelerate or job.accelerate_config not in (None, NO_ACCELERATE_CONFIG):
        from glaunch.config.accelerate import accelerate_layer

        own = accelerate_layer(_accelerate_config(job, merged), layers[0].accelerate)
        for key in ("master_addr", "master_port", "node_rank") if job.on != "local" else ():
            own.settings.pop(key, None)  # The provider assigns them.
        below.insert(0 if "num_processes" in layers[0].accelerate else len(below), own)
    if program := how_to_run(job):
        above, extra_args = [Layer.of("command line", {"args": job.args, **program})], ()
    return (
        merge_layers([*above, layers[0], *below, *layers[1:]], extra_args)
        if above or below
        else (job, merged)
    )


def default_accelerate_config() -> str | None:
    cache = os.path.join(os.environ.get("XDG_CACHE_HOME", "~/.cache"), "huggingface")
    path = os.path.expanduser(
        os.path.join(os.environ.get("HF_HOME", cache), "accelerate/default_config.yaml")
    )
    return path if os.path.isfile(path) else None


def _accelerate_config(job: Job, merged: Layer) -> str | None:
    """With only Accelerate's flags, its default file counts, as it does under its own launcher."""
    if job.accelerate_config == NO_ACCELERATE_CONFIG:
        return None
    if job.accelerate_config is None:
        return default_accelerate_config()
    return merged.settings["accelerate_config"].path(job.accelerate_config)


def merge_layers(layers: list[Layer], extra_args: Sequence[str] = ()) -> tuple[Job, Layer]:
    """The job that `layers`, the strongest first, make up, and the value that won for each setting."""
    merged = Layer()
    for layer in reversed(layers):
        merged.settings.update(layer.settings)
        merged.env.update(layer.env)
        for plugin, table in layer.plugins.items():
            merged.plugins.setdefault(plugin, {}).update(table)

    read = {key: given.read(OPTIONS[key].read) for key, given in merged.settings.items()}
    fields = {key: value for key, value in read.items() if key not in WITHOUT_EFFECT}
    _anchor_paths(fields, merged)
    fields["args"] = (*fields.get("args", ()), *extra_args)
    fields["env"] = {name: given.read(values.text) for name, given in merged.env.items()}
    fields["plugin"] = _plugin_list(layers)
    if fields.get("hosts") or fields.get("hostfile"):
        fields.setdefault("on", "ssh")
    return Job(**fields), merged


def is_plugin_file(name: str) -> bool:
    return name.endswith(".py") or os.sep in name


def _chosen_preset(flag: str | None, found: list[files.ConfigFile]) -> SourcedValue | None:
    if flag:
        return SourcedValue(flag, "--preset", "--preset")
    if variable := os.environ.get("GLAUNCH_PRESET"):
        return SourcedValue(variable, "GLAUNCH_PRESET", "$GLAUNCH_PRESET")
    return next((file.default_preset for file in found if file.default_preset), None)


def _presets(chosen: SourcedValue | None, found: list[files.ConfigFile]) -> list[Layer]:
    if chosen is None:
        return []
    name = chosen.read(values.word)
    if layers := [file.presets[name] for file in found if name in file.presets]:
        return layers
    known = [preset for file in found for preset in file.presets]
    where = " or ".join(file.path for file in found) or "glaunch.toml"
    advice = suggestion(name, known) if known else f"Add a [presets.{name}] table."
    raise chosen.error(f"unknown preset {name!r}: it is not in {where}. {advice}")


def _forget_other_scripts(layers: list[Layer]) -> None:
    if (named := layers[0].settings.get("script")) is None:
        return
    wanted = named.read(values.text)
    theirs = next((layer.settings["script"] for layer in layers[1:] if "script" in layer.settings), None)
    if theirs is None or wanted == (script := theirs.read(values.text)):
        return
    if os.path.abspath(wanted) != os.path.abspath(theirs.path(script)):
        for layer in layers[2:]:
            for key in _ABOUT_THE_SCRIPT:
                layer.settings.pop(key, None)


def _anchor_paths(fields: dict[str, Any], merged: Layer) -> None:
    """Make each relative path count from the file that gave it. A bare command name is left to PATH."""
    for key, value in fields.items():
        given = merged.settings[key]
        if not value:
            continue
        if OPTIONS[key].is_path and OPTIONS[key].repeats:
            fields[key] = tuple(map(given.path, value))
        elif key == "script" and fields.get("no_python") and os.sep not in value:
            beside = os.path.join(given.folder or os.curdir, value)
            fields[key] = beside if given.find_line and os.path.isfile(beside) else value
        elif (
            OPTIONS[key].is_path
            or (key == "script" and (fields.get("run_path") or not fields.get("module")))
            or (key == "python" and os.sep in value)
        ):
            fields[key] = given.path(value)


def _plugin_list(layers: list[Layer]) -> tuple[str, ...]:
    """Every source adds to this list, so `-p` does not drop the plugins that a project needs."""
    names = []
    for layer in reversed(layers):
        if given := layer.settings.get("plugin"):
            for name in given.read(values.one_or_many):
                names.append(os.path.abspath(given.path(name)) if is_plugin_file(name) else name)
    return tuple(dict.fromkeys(names))
