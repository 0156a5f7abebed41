"""Bringing a run's results from its nodes, without ever overwriting newer work."""

import os
import re
import stat
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import IO, Any, NamedTuple

from glaunch.errors import reason
from glaunch.messages import counted, note, size_text, warn
from glaunch.remote.project_files import patterns
from glaunch.runs import storage
from glaunch.runs.run import Run, stored

_NAMED = 3


@dataclass(kw_only=True)
class Fetched:
    """Paths count from `folder`."""

    folder: str
    files: list[str] = field(default_factory=list)
    size: int = 0
    set_aside: dict[str, str] = field(default_factory=dict)
    """Files that came under another name, because a newer one here or another node's has theirs."""
    left: list[str] = field(default_factory=list)
    """Results that are still only on a host: past the size limit, or not fetched because of a problem."""
    unnamed: list[str] = field(default_factory=list)
    """Files that the job changed and no glob names."""
    problems: list[str] = field(default_factory=list)

    @property
    def is_complete(self) -> bool:
        """Whether all that was asked for is here."""
        return not (self.left or self.problems)

    @property
    def summary(self) -> str:
        lines = [f"fetched {counted(len(self.files), 'file')} ({size_text(self.size)}) into {self.folder}"]
        lines[0] += f": {_some(self.files)}." if self.files else "."
        if self.set_aside:
            renamed = _some([f"{path} as {name}" for path, name in self.set_aside.items()])
            lines.append(f"To spare a newer file of the same name, or another node's, it saved {renamed}.")
        if self.left:
            why = "" if self.problems else ", for --fetch-size"
            lines.append(f"{counted(len(self.left), 'file')} stayed behind{why}: {_some(self.left)}.")
        return "\n  ".join([*lines, *self.problems])

    def report(self) -> None:
        """Tell the user at the end of a run, unless there was nothing to fetch."""
        if not self.is_complete:
            warn(self.summary)
        elif self.files:
            note(self.summary)


class _Result(NamedTuple):
    stamp: list[Any]
    name: str
    """Where it goes."""


class Fetch:
    """For a provider: which of a run's results to bring back, and storing each without overwriting newer work.

    The run's facts `code_folder` and `workdir` are its bundle's `root` and `workdir`. `fetched.json` in the record
    notes each copy, which tells it from a file that the user has changed since.
    """

    fetched: Fetched
    """Add to its `problems` whatever else goes wrong."""

    def __init__(self, run: Run, globs: Sequence[str] = ()) -> None:
        self._run, self._workdir = run, run.facts.get("workdir", ".")
        self._globs = list(globs or stored(run)["settings"]["fetch"])
        self._notes: dict[str, dict[str, list[Any]]] = {}
        with suppress(*storage.DAMAGED):
            self._notes = storage.read_document(f"{run.folder}/fetched.json")["files"]
        self._wanted: dict[tuple[int, str], _Result] = {}
        self._swept: set[str] = set()
        self.fetched = Fetched(folder=run.facts.get("code_folder") or run.folder)

    def choose(self, listings: Mapping[int, Mapping[str, Sequence[Any]]]) -> dict[int, list[str]]:
        """The paths to get from each node. A listing gives each changed file's size, and then its time or digest."""
        spec = patterns([glob.removeprefix(".") if glob.startswith("./") else glob for glob in self._globs])
        versions: dict[str, list[list[Any]]] = {}
        results = []
        for node, files in sorted(listings.items()):
            for path, stamp in ((path, list(stamp)) for path, stamp in files.items()):
                if stamp in versions.setdefault(path, []):
                    continue  # The nodes share the folder, or made the same file.
                versions[path].append(stamp)
                name = path if len(versions[path]) == 1 else f"{path}.node{node}"
                if self._is_here(name, stamp):
                    continue
                if not self._globs or spec.match_file(os.path.relpath(path, self._workdir)):
                    results.append((stamp[0], path, node, _Result(stamp, name)))
                else:
                    self.fetched.unnamed.append(path)
        room = float("inf") if self._globs else stored(self._run)["settings"]["fetch_size"]
        chosen: dict[int, list[str]] = {}
        for size, path, node, result in sorted(results):
            if (room := room - size) >= 0:
                self._wanted[node, path] = result
                chosen.setdefault(node, []).append(path)
            else:
                self.fetched.left.append(path)
        return chosen

    def store(self, node: int, path: str, write: Callable[[IO[bytes]], int]) -> None:
        """`write` fills the file and gives its mode. An `OSError` is noted as a problem."""
        result = self._wanted[node, path]
        try:
            with self._open(result.name) as file:
                try:
                    self._publish(path, result, file, write(file))
                finally:
                    with suppress(FileNotFoundError):
                        os.unlink(file.name)
        except OSError as error:
            self.fetched.problems.append(f"Cannot fetch {_some([path])}: {reason(error)}.")
        else:
            del self._wanted[node, path]

    def finish(self) -> Fetched:
        """What was chosen and not stored counts as left."""
        with suppress(OSError):
            storage.write_document(f"{self._run.folder}/fetched.json", {"format": 1, "files": self._notes})
        self.fetched.left += [path for _, path in self._wanted]
        self._wanted = {}
        self.fetched.files.sort()
        return self.fetched

    def _is_here(self, name: str, stamp: list[Any]) -> bool:
        is_noted = self._notes.get(name, {}).get("there") == stamp
        return is_noted and os.path.lexists(os.path.join(self.fetched.folder, name))

    def _open(self, name: str) -> IO[bytes]:
        root = self.fetched.folder
        parent = os.path.dirname(os.path.join(root, name))
        if os.path.isabs(name) or ".." in name.split("/"):
            raise OSError(0, "its path leaves the project")
        os.makedirs(parent, exist_ok=True)
        if parent not in self._swept:
            self._swept.add(parent)
            _remove_abandoned(parent)
        return tempfile.NamedTemporaryFile(
            dir=parent, prefix=f"{_partial_prefix()}{os.getpid()}-", delete=False
        )

    def _publish(self, path: str, result: _Result, file: IO[bytes], mode: int) -> None:
        size = file.seek(0, os.SEEK_END)
        file.close()
        os.chmod(file.name, mode)
        name = result.name if self._may_replace(result.name) else f"{result.name}.{self._run.id}"
        os.replace(file.name, target := os.path.join(self.fetched.folder, name))
        here = _stamp(os.lstat(target)) if name == result.name else []
        self._notes[result.name] = {"there": result.stamp, "here": here}
        self.fetched.files.append(name)
        self.fetched.size += size
        if name != path:
            self.fetched.set_aside[path] = name

    def _may_replace(self, name: str) -> bool:
        """Only this machine's clock is used, since a host's may be off."""
        try:
            status = os.lstat(os.path.join(self.fetched.folder, name))
        except FileNotFoundError:
            return True
        is_own_copy = self._notes.get(name, {}).get("here") == _stamp(status)
        return stat.S_ISREG(status.st_mode) and (is_own_copy or status.st_mtime <= self._run.started)


def _partial_prefix() -> str:
    """A pid follows, which means something only on this machine."""
    return f".glaunch-partial-{os.uname().nodename}-"


def _remove_abandoned(folder: str) -> None:
    """A fetch that was killed may have left most of a checkpoint, under a name that nobody sees."""
    for name in os.listdir(folder):
        found = re.fullmatch(rf"{re.escape(_partial_prefix())}(\d+)-\w+", name)
        if found and not os.path.exists(f"/proc/{found[1]}"):
            with suppress(OSError):
                os.unlink(os.path.join(folder, name))


def _stamp(status: os.stat_result) -> list[int]:
    return [status.st_size, status.st_mtime_ns]


def _some(names: Sequence[str]) -> str:
    shown = ", ".join(name if name.isprintable() else ascii(name) for name in names[:_NAMED])
    return shown + (f" and {len(names) - _NAMED} more" if len(names) > _NAMED else "")
