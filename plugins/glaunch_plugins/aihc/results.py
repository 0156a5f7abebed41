"""Bringing home what the pods left in the bucket, without ever overwriting newer work."""

import hashlib
import io
import json
import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import IO, NamedTuple

from pathspec import GitIgnoreSpec

import glaunch
from glaunch_plugins.aihc.bos import Store
from glaunch_plugins.aihc.errors import AihcError

UPLOADS = ("runtime.tar.gz", "code.tar.gz")
_MARKS = ("started", "saving", "files.json")


class _Saved(NamedTuple):
    size: int
    node: int
    kind: str
    """`code` or `profile`."""
    path: str
    mode: int
    digest: str

    @property
    def key(self) -> str:
        return f"node-{self.node}/{self.kind}/{self.path}"


class Results:
    """For a run that has ended. pod_start.py is the other side."""

    def __init__(self, run: glaunch.Run, store: Store) -> None:
        self._run, self._store = run, store
        self._saved: list[_Saved] = []
        self._nodes = range(run.facts["pods"] if run.facts.get("saves_files") else 0)
        self._fetched = glaunch.Fetched(folder=run.facts.get("code_folder") or run.folder)

    def fetch(self, globs: Sequence[str]) -> glaunch.Fetched:
        """All traces, and the files that `globs` or the run's `--fetch` name, or else all that fit its limit."""
        try:
            for node in self._nodes:
                self._list(node)
        except AihcError as error:
            self._fetched.problems.append(str(error))
            return self._fetched
        wanted = list(self._chosen(globs))
        for index, (saved, name) in enumerate(wanted):
            try:
                self._bring(saved, name)
            except (AihcError, OSError) as error:
                self._fetched.problems.append(
                    f"Cannot fetch {saved.path!a}: {getattr(error, 'strerror', error)}"
                )
                is_hopeless = isinstance(error, AihcError)
                self._fetched.left += [
                    one.path for one, _ in wanted[index : None if is_hopeless else index + 1]
                ]
                if is_hopeless:
                    break
        self._fetched.files.sort()
        return self._fetched

    def remove(self) -> None:
        """What lists the files goes last, so that this can be repeated."""
        marks = [f"node-{node}/{name}" for name in _MARKS for node in self._nodes]
        for key in (*UPLOADS, *(saved.key for saved in self._saved), *marks):
            self._store.delete(key)

    def _list(self, node: int) -> None:
        listing = io.BytesIO()
        if not self._store.get(f"node-{node}/files.json", listing):
            if self._store.get(f"node-{node}/started", listing):
                self._fetched.problems.append(f"Node {node} ended before it had saved its files.")
            return
        try:
            for name, file in json.load(listing)["files"].items():
                kind, _, path = name.partition("/")
                if kind not in ("code", "profile") or {"", ".", ".."} & set(path.split("/")) or "\0" in path:
                    raise ValueError(name)
                self._saved.append(
                    _Saved(int(file["size"]), node, kind, path, file["mode"] & 0o777, file["sha256"])
                )
        except (ValueError, KeyError, TypeError, AttributeError):
            self._fetched.problems.append(f"The list of node {node}'s files is damaged.")

    def _chosen(self, globs: Sequence[str]) -> Iterator[tuple[_Saved, str]]:
        """The smallest first, each with its name here."""
        with open(f"{self._run.folder}/run.json") as record:
            settings = json.load(record)["settings"]
        globs = [
            glob.removeprefix(".") if glob.startswith("./") else glob for glob in globs or settings["fetch"]
        ]
        try:
            spec = GitIgnoreSpec.from_lines(globs)
        except ValueError as error:
            raise glaunch.UsageError(f"{error}. Write a glob as in .gitignore.") from None
        first: dict[tuple[str, str], _Saved] = {}
        distinct = []
        for saved in self._saved:
            earlier = first.setdefault((saved.kind, saved.path), saved)
            if earlier is saved or earlier.digest != saved.digest:
                distinct.append((saved, saved.path if earlier is saved else f"{saved.path}.node{saved.node}"))
        room = settings["fetch_size"]
        for saved, name in sorted(distinct):
            if any(
                _digest_of(self._target(saved, one)) == saved.digest
                for one in (name, f"{name}.{self._run.id}")
            ):
                continue
            if saved.kind == "profile" or spec.match_file(
                os.path.relpath(saved.path, self._run.facts["workdir"])
            ):
                yield saved, name
            elif globs:
                self._fetched.unnamed.append(saved.path)
            elif (room := room - saved.size) >= 0:
                yield saved, name
            else:
                self._fetched.left.append(saved.path)

    def _target(self, saved: _Saved, name: str) -> str:
        return os.path.join(
            self._fetched.folder if saved.kind == "code" else f"{self._run.folder}/profile", name
        )

    def _bring(self, saved: _Saved, name: str) -> None:
        os.makedirs(parent := os.path.dirname(self._target(saved, name)), exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=parent, prefix=".glaunch-", delete=False) as file:
            try:
                if not self._store.get(saved.key, file) or _digest(file) != saved.digest:
                    raise OSError(0, "the bucket does not hold what the pod saved.")
                os.chmod(file.name, saved.mode)
                if not self._may_replace(self._target(saved, name)):
                    name = f"{name}.{self._run.id}"
                os.replace(file.name, self._target(saved, name))
            finally:
                with suppress(FileNotFoundError):
                    os.unlink(file.name)
        if saved.kind == "code":
            self._fetched.files.append(name)
            self._fetched.size += saved.size
            if name != saved.path:
                self._fetched.set_aside[saved.path] = name

    def _may_replace(self, path: str) -> bool:
        if not os.path.lexists(path):
            return True
        return (
            os.path.isfile(path) and not os.path.islink(path) and os.path.getmtime(path) <= self._run.started
        )


def _digest(file: IO[bytes]) -> str:
    digest = hashlib.sha256()
    while block := file.read(1 << 20):
        digest.update(block)
    return digest.hexdigest()


def _digest_of(path: str) -> str | None:
    if not os.path.isfile(path):
        return None
    with suppress(OSError), open(path, "rb") as file:
        return _digest(file)
    return None
