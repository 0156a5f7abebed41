"""Bringing a run's results from its hosts, without ever overwriting newer work."""

import os
import stat
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import IO, NamedTuple

from glaunch.errors import GlaunchError, reason
from glaunch.messages import counted, size_text
from glaunch.remote.connection import Frame
from glaunch.remote.project_files import patterns
from glaunch.remote.ssh_node import SshNode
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


class _Result(NamedTuple):
    node: SshNode
    path: str
    stamp: list[int]
    """Its size and time on the host."""
    name: str
    """Where it goes."""


class Fetch:
    """`fetched.json` in the record notes each copy, which tells it from a file that the user has changed since."""

    def __init__(self, run: Run, root: str, workdir: str, globs: Sequence[str]) -> None:
        self._run, self._workdir = run, workdir
        self._globs = list(globs or stored(run)["settings"]["fetch"])
        self._notes: dict[str, dict[str, list[int]]] = {}
        with suppress(*storage.DAMAGED):
            self._notes = storage.read_document(f"{run.folder}/fetched.json")["files"]
        self._wanted: dict[SshNode, dict[str, _Result]] = {}
        self.fetched = Fetched(folder=root)

    def choose(self, listings: dict[SshNode, dict[str, list[int]]]) -> None:
        spec = patterns([glob.removeprefix(".") if glob.startswith("./") else glob for glob in self._globs])
        versions: dict[str, list[list[int]]] = {}
        results = []
        for node, files in listings.items():
            for path, stamp in files.items():
                if stamp in versions.setdefault(path, []):
                    continue  # The hosts share the folder.
                versions[path].append(stamp)
                name = path if len(versions[path]) == 1 else f"{path}.node{node.index}"
                if self._is_here(name, stamp):
                    continue
                if not self._globs or spec.match_file(os.path.relpath(path, self._workdir)):
                    results.append(_Result(node, path, stamp, name))
                else:
                    self.fetched.unnamed.append(path)
        room = float("inf") if self._globs else stored(self._run)["settings"]["fetch_size"]
        for result in sorted(results, key=lambda result: (result.stamp[0], result.path)):
            if (room := room - result.stamp[0]) >= 0:
                self._wanted.setdefault(result.node, {})[result.path] = result
            else:
                self.fetched.left.append(result.path)

    def copy_from(self, node: SshNode) -> None:
        wanted = self._wanted.get(node, {})
        receiving: dict[str, IO[bytes]] = {}

        def take(frame: Frame, data: bytes) -> None:
            if not (result := wanted.get(frame["path"])):
                return
            try:
                if result.path not in receiving:
                    receiving[result.path] = self._open(result.name)
                receiving[result.path].write(data)
                if frame["kind"] == "end":
                    if frame["problem"]:
                        raise OSError(0, frame["problem"])
                    self._publish(result, receiving[result.path], frame["mode"])
                    del wanted[result.path], receiving[result.path]
            except OSError as error:
                self.fetched.problems.append(f"Cannot fetch {result.path}: {reason(error)}.")
                self.fetched.left.append(wanted.pop(result.path).path)

        try:
            if wanted:
                node.connection.ask("send_files", on_frame=take, paths=list(wanted))
        except GlaunchError as error:
            node.close()
            self.fetched.problems.append(str(error))
        finally:
            self.fetched.left += wanted
            for file in receiving.values():
                with suppress(OSError):
                    os.unlink(file.name)
                    file.close()

    def finish(self) -> Fetched:
        with suppress(OSError):
            storage.write_document(f"{self._run.folder}/fetched.json", {"format": 1, "files": self._notes})
        self.fetched.files.sort()
        return self.fetched

    def _is_here(self, name: str, stamp: list[int]) -> bool:
        note = self._notes.get(name)
        return bool(
            note and note["there"] == stamp and os.path.lexists(os.path.join(self.fetched.folder, name))
        )

    def _open(self, name: str) -> IO[bytes]:
        root = self.fetched.folder
        parent = os.path.dirname(os.path.join(root, name))
        if os.path.isabs(name) or ".." in name.split("/"):
            raise OSError(0, "its path leaves the project")
        os.makedirs(parent, exist_ok=True)
        return tempfile.NamedTemporaryFile(dir=parent, prefix=".glaunch-", delete=False)

    def _publish(self, result: _Result, file: IO[bytes], mode: int) -> None:
        size = file.tell()
        file.close()
        os.chmod(file.name, mode)
        name = result.name if self._may_replace(result.name) else f"{result.name}.{self._run.id}"
        os.replace(file.name, target := os.path.join(self.fetched.folder, name))
        here = _stamp(os.lstat(target)) if name == result.name else []
        self._notes[result.name] = {"there": result.stamp, "here": here}
        self.fetched.files.append(name)
        self.fetched.size += size
        if name != result.path:
            self.fetched.set_aside[result.path] = name

    def _may_replace(self, name: str) -> bool:
        """Only this machine's clock is used, since a host's may be off."""
        try:
            status = os.lstat(os.path.join(self.fetched.folder, name))
        except FileNotFoundError:
            return True
        is_own_copy = self._notes.get(name, {}).get("here") == _stamp(status)
        return stat.S_ISREG(status.st_mode) and (is_own_copy or status.st_mtime <= self._run.started)


def _stamp(status: os.stat_result) -> list[int]:
    return [status.st_size, status.st_mtime_ns]


def _some(names: Sequence[str]) -> str:
    shown = ", ".join(name if name.isprintable() else ascii(name) for name in names[:_NAMED])
    return shown + (f" and {len(names) - _NAMED} more" if len(names) > _NAMED else "")
