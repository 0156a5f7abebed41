"""`glaunch rerun`."""

import os
import re
import tarfile
import tempfile
from collections.abc import Iterator, Mapping
from typing import Any

from glaunch import messages
from glaunch.cli.arguments import Arguments
from glaunch.cli.launch import carry_out, launch
from glaunch.config.job import OPTIONS, Job
from glaunch.config.layer import Layer
from glaunch.config.resolve import Resolved, complete, resolve
from glaunch.errors import GlaunchError, UsageError, reason
from glaunch.masking import MASK
from glaunch.provenance import environment
from glaunch.provenance.checkout import check_out
from glaunch.provenance.code import Code
from glaunch.runs import storage
from glaunch.runs.provenance import stored_provenance
from glaunch.runs.run import Run, find_run, stored

_HELP = """\
Usage: glaunch rerun RUN [OPTIONS] [-- ARGS]

  Run a run's code and command again, in a new folder.

  OPTIONS are those of a launch, and replace the run's. ARGS are added to the
  script's. RUN is an id, the start of one, a name, or last."""
# The first three belong to one launch. What the two files gave is in the record.
_NOT_AGAIN = ("name", "after", "detach", "env_file", "accelerate_config")


def rerun(words: list[str]) -> int:
    if {"-h", "--help"} & set(words[:2]):
        print(_HELP)
        return 0
    if not words or words[0].startswith("-"):
        raise UsageError("name the run first, as in: glaunch rerun last")
    run, rest = find_run(words[0]), words[1:]
    cut = rest.index("--") if "--" in rest else len(rest)
    arguments = Arguments(rest[:cut])
    known = stored_provenance(run.folder)
    if not (known and known["code"]):
        return _by_its_command(run, rest[:cut], rest[cut + 1 :])
    code = Code(**known["code"])
    settings, problems = _usable_settings(run, known["settings"], arguments.layer)
    os.makedirs(checkouts := f"{storage.state_folder()}/reruns", 0o700, exist_ok=True)
    target = tempfile.mkdtemp(prefix=f"{run.id}-", dir=checkouts)
    is_dry = "dry_run" in arguments.switches
    try:
        problems += check_out(code, run.folder, run.started, target)
        plugins = _usable_plugins(known["plugins"])
        recorded = Layer.of(f"run {run.id}", _moved(settings, code.root, target), plugins)
        problems += _restore_variables(known, code.root, target)
        _anchor_here(arguments.layer)
        os.makedirs(start := _moved(stored(run)["cwd"], code.root, target), exist_ok=True)
        os.chdir(start)
        job, merged = complete([arguments.layer, recorded], rest[cut + 1 :])
    except (GlaunchError, OSError, tarfile.TarError) as error:
        storage.remove_tree(target)
        if isinstance(error, GlaunchError):
            raise
        raise GlaunchError(f"cannot restore run {run.id}: {reason(error)}.") from None
    for problem in (*problems, *_differences(known, job)):
        messages.warn(f"not as in run {run.id}: {problem}.")
    if not is_dry:
        messages.note(f"running in {start}, where files with relative paths will be written.")
    try:
        return carry_out(Resolved(job, merged, (), None), arguments, ["rerun", run.id, *rest])
    finally:
        if is_dry:
            storage.remove_tree(target)


def _by_its_command(run: Run, options: list[str], more: list[str]) -> int:
    """For a record of an earlier release, or of a run that ended before its workers began."""
    program, *words = stored(run)["command"]
    if program != "glaunch" or any(MASK in word for word in words) or not os.path.isdir(stored(run)["cwd"]):
        raise UsageError(
            f"run {run.id} has too little in its record to be run again. glaunch show {run.id} has its command."
        )
    messages.warn(f"run {run.id} has no record of its code, so this runs today's, in {stored(run)['cwd']}.")
    os.chdir(stored(run)["cwd"])
    script = stored(run)["settings"]["script"]
    place = words.index(script) if script in words else len(words)
    return launch([*words[:place], *options, *words[place:], *more])


def _usable_settings(run: Run, recorded: Mapping[str, Any], given: Layer) -> tuple[dict[str, Any], list[str]]:
    settings = {
        key: value
        for key, value in recorded.items()
        if key in OPTIONS and key not in _NOT_AGAIN and value is not None
    }
    if given.settings.keys() & {"avoid_hosts", "on"}:
        settings.pop("avoid_hosts", None)
    elif stored(run)["provider"] != "local" and (evicted := run.evicted_machines()):
        messages.note(
            f"avoiding {messages.some_of(evicted)}, which run {run.id} evicted. --avoid-hosts none undoes that."
        )
        settings["avoid_hosts"] = [*settings.get("avoid_hosts", ()), *evicted]
    if "script" in given.settings:
        settings["args"] = []
    elif MASK in str([settings["script"], settings.get("args")]):
        raise UsageError(
            f"the arguments of run {run.id} hold a secret, which no record keeps. Give the script and its arguments "
            f"again: glaunch rerun {run.id} SCRIPT ARGS"
        )
    secret = [name for name, value in settings["env"].items() if MASK in value]
    settings["env"] = {name: value for name, value in settings["env"].items() if name not in secret}
    settings["env"] |= {name: os.environ[name] for name in secret if name in os.environ}
    if secret and recorded.get("env_file"):
        settings["env_file"] = [
            path for path in recorded["env_file"] if os.path.exists(os.path.join(stored(run)["cwd"], path))
        ]
    settings["input"] = [
        f"{run.folder}/inputs/{os.path.basename(path)}" for path in settings.get("input", ())
    ]
    unset = [
        name for name in secret if name not in {*os.environ, *given.env} and not settings.get("env_file")
    ]
    return settings, [f"the secret {name} is not set; export it" for name in unset]


def _usable_plugins(tables: Mapping[str, Mapping[str, Any]]) -> dict[str, dict[str, Any]]:
    """Credentials come from today's config."""
    today = resolve(Layer()).merged.plugins
    usable: dict[str, dict[str, Any]] = {name: {} for name in tables}
    for name, table in tables.items():
        for key, value in table.items():
            if MASK not in str(value) and value is not None:
                usable[name][key] = value
            elif key in today.get(name, {}):
                usable[name][key] = today[name][key].value
    return usable


def _anchor_here(given: Layer) -> None:
    """A path on this command line counts from this folder."""
    for key, value in given.settings.items():
        if OPTIONS[key].is_path or key == "python":
            given.settings[key] = value._replace(folder=os.getcwd())


def _moved(value: Any, root: str, target: str) -> Any:
    """With each path into the project leading into the checkout. An interpreter stays where it is."""
    if isinstance(value, dict):
        return {
            key: item if key in ("python", "input") else _moved(item, root, target)
            for key, item in value.items()
        }
    if isinstance(value, list):
        return [_moved(item, root, target) for item in value]
    if isinstance(value, str) and root != "/":
        return re.sub(rf"(^|[=:]){re.escape(root)}(?=[/:]|$)", lambda found: found[1] + target, value)
    return value


def _restore_variables(known: Mapping[str, Any], root: str, target: str) -> list[str]:
    then, now = known["variables"], environment.variables_that_matter((), ())
    problems = []
    for name in then.keys() | now.keys():
        if name.endswith("VISIBLE_DEVICES"):
            # Yesterday's devices may be someone else's today.
            problems += [f"{name} was {then.get(name, 'not set')}"] * (then.get(name) != now.get(name))
        elif name in then:
            os.environ[name] = _moved(then[name], root, target)
        else:
            del os.environ[name]
    # A project that is installed as editable would be imported from the working tree.
    if inside := [moved for path in known.get("paths", ()) if (moved := _moved(path, root, target)) != path]:
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [*inside, os.environ.get("PYTHONPATH")]))
    return problems


def _differences(known: Mapping[str, Any], job: Job) -> Iterator[str]:
    if known.get("edited"):
        yield f"{messages.some_of(known['edited'])} changed after its launch, and this is the last version that it ran"
    if job.on != "local" or "packages" not in known:
        return
    python, paths = environment.search_path(job)
    then, now = (
        {"Python": known["machine"]["python"], **known["packages"]},
        {"Python": python, **environment.packages_in(paths)},
    )
    if changed := [
        f"{name} is {now.get(name, 'gone')}, not {old}" for name, old in then.items() if now.get(name) != old
    ]:
        yield messages.some_of(changed, 10)
