"""The state of a project's code: its commit, and the files that differ from that commit."""

import io
import os
import stat
import subprocess
import tarfile
import zlib
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from glaunch.masking import find_secrets, secret_values
from glaunch.remote.private_files import is_private
from glaunch.runs.storage import state_folder

SIZE_LIMIT = 5 << 20
_LARGEST_UNTRACKED, _MOST_FILES, _MOST_LOOKED_AT = 1 << 20, 1000, 5000
SOURCE = (".py", ".yaml", ".yml", ".toml", ".sh", ".cfg", ".ini", ".gin", ".c", ".cc", ".cpp", ".cu", ".h")
"""Untracked files of other kinds are taken for data or results."""
_CHANGED_BY_JOBS = (".hydra", "wandb", "lightning_logs", "__pycache__", "node_modules")
_DEADLINE = 60


class Code(NamedTuple):
    root: str
    commit: str | None
    files: dict[str, str]
    """Those that are kept, with their `checksum`. Paths count from `root`."""
    deleted: list[str]
    left_out: dict[str, str]
    """Each with the reason."""


def git(root: str, *words: str) -> str | None:
    """`None` if it fails. It takes no lock, which would get in the way of the user's own git."""
    command = ["git", "--no-optional-locks", "-C", root, "-c", "core.fsmonitor=false", *words]
    with suppress(OSError, subprocess.SubprocessError):
        done = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_DEADLINE,
            check=True,
            start_new_session=True,
        )
        return os.fsdecode(done.stdout)
    return None


def read_code(folder: str, secrets: Collection[str]) -> tuple[Code, bytes]:
    """And a tar archive of its `files`."""
    root, commit, tracked, untracked = _changes(folder)
    code, buffer = Code(root, commit, {}, [], {}), io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for path in (*tracked, *filter(_is_source, untracked)):
            full = os.path.join(root, path)
            room = SIZE_LIMIT - buffer.tell() if len(code.files) < _MOST_FILES else 0
            try:
                status = os.lstat(full)
                if stat.S_ISLNK(status.st_mode) and path not in tracked:
                    continue
                content = _content(
                    full, path, status, room if path in tracked else min(room, _LARGEST_UNTRACKED), secrets
                )
            except FileNotFoundError:
                code.deleted.extend([path] if path in tracked else [])
                continue
            except OSError:
                content = "it could not be read"
            if isinstance(content, str):
                code.left_out[path] = content
                continue
            entry = tarfile.TarInfo(path)
            entry.size, entry.mode = len(content), status.st_mode & 0o777
            archive.addfile(entry, io.BytesIO(content))
            code.files[path] = checksum(content)
    return code._replace(left_out=dict(islice(code.left_out.items(), _MOST_FILES))), buffer.getvalue()


def edited(before: Code, after: Code) -> list[str]:
    """The source files that differ. A new untracked one may be the job's own output."""
    paths = {path for path, known in before.files.items() if after.files.get(path) != known}
    paths |= set(before.deleted) ^ set(after.deleted)
    if before.commit:
        listing = git(before.root, "diff", "--name-only", "--no-renames", "-z", before.commit) or ""
        paths |= set(listing.split("\0")) - {*before.files, *before.deleted, *before.left_out}
        # A change that has only been committed since is no edit.
        paths = {
            path
            for path in paths
            if path not in before.files or before.files[path] != _checksum_now(before.root, path)
        }
    return sorted(filter(_is_source, paths))


def checksum(content: bytes) -> str:
    """It only has to notice an edit. hashlib would load OpenSSL, which adds a fifth to the launcher's memory."""
    return f"{zlib.crc32(content):08x}{len(content):x}"


def _checksum_now(root: str, path: str) -> str | None:
    with suppress(OSError), open(os.path.join(root, path), "rb") as file:
        return checksum(file.read(SIZE_LIMIT + 1))
    return None


def _changes(folder: str) -> tuple[str, str | None, Collection[str], list[str]]:
    found = (
        (git(folder, "rev-parse", "--show-toplevel", "HEAD") or "").splitlines() if _is_in_git(folder) else []
    )
    if (
        len(found) == 2
        and (status := git(found[0], "status", "--porcelain", "-z", "-uall", "--no-renames")) is not None
    ):
        entries = [(entry[:2] == "??", entry[3:]) for entry in status.split("\0") if entry]
        tracked = dict.fromkeys(path for is_new, path in entries if not is_new)
        return found[0], found[1], tracked, _nearest_first([path for is_new, path in entries if is_new])
    return folder, None, {}, _nearest_first(list(islice(_walk(folder), _MOST_LOOKED_AT)))


def _is_in_git(folder: str) -> bool:
    marker, parent = os.path.join(folder, ".git"), os.path.dirname(folder)
    if os.path.isfile(marker) or os.path.exists(os.path.join(marker, "HEAD")):
        return True
    return parent != folder and _is_in_git(parent)


def _nearest_first(paths: list[str]) -> list[str]:
    return sorted(paths, key=lambda path: (not path.endswith(".py"), path.count("/"), path))


def _walk(root: str) -> Iterator[str]:
    """Level by level, so that a folder of data does not use up the limit."""
    folders = [root]
    for folder in folders:
        with suppress(OSError), os.scandir(folder) as listing:
            entries = list(islice(listing, _MOST_FILES))
            if folder == root or {"pyvenv.cfg", "conda-meta"}.isdisjoint(entry.name for entry in entries):
                for entry in (entry for entry in entries if not entry.name.startswith(".")):
                    yield os.path.relpath(entry.path, root)
                    if entry.is_dir(follow_symlinks=False) and entry.path != state_folder():
                        folders.append(entry.path)


def _is_source(path: str) -> bool:
    return path.endswith(SOURCE) and set(path.split("/")).isdisjoint(_CHANGED_BY_JOBS)


def _content(
    full: str, path: str, status: os.stat_result, room: int, secrets: Collection[str]
) -> bytes | str:
    """Or why it is not kept."""
    if not stat.S_ISREG(status.st_mode):
        return "it is a link or a submodule"
    if status.st_size > room or not room:
        return f"it does not fit into {SIZE_LIMIT >> 20} MB"
    with open(full, "rb") as file:
        content = file.read(room)
    text = content.decode(errors="replace")
    # In a program, much that only might be a secret is a variable's name.
    found = secret_values({"file": text}, ()) if path.endswith(".py") else find_secrets({"file": text})
    has_secret = found or any(secret in text for secret in secrets)
    return "it may hold a credential" if has_secret or is_private(full, path, status.st_size) else content
