"""A recorded run's code in a new folder, with links to the data that the run found beside it."""

import os
import tarfile
from contextlib import suppress
from itertools import islice

from glaunch.errors import GlaunchError
from glaunch.provenance.code import Code, git
from glaunch.runs.provenance import CHANGES
from glaunch.runs.storage import state_folder

_MOST_LOOKED_AT = 20_000


def check_out(code: Code, record: str, started: float, target: str) -> list[str]:
    """Gives what could not be restored."""
    os.makedirs(target, 0o700, exist_ok=True)
    if code.commit:
        cloned = git(target, "clone", "--quiet", "--shared", "--no-checkout", code.root, ".")
        if cloned is None or git(target, "checkout", "--quiet", "--detach", code.commit) is None:
            raise GlaunchError(
                f"the run's commit {code.commit[:10]} is not in {code.root}. Fetch it with git, and try again."
            )
    for path in code.deleted:
        with suppress(OSError):
            os.unlink(os.path.join(target, path))
    if code.files:
        _unpack(f"{record}/{CHANGES}", target)
    problems = []
    for path, why in code.left_out.items():
        problems.append(f"{path} is today's, and was not recorded since {why}")
        with suppress(OSError):
            os.unlink(os.path.join(target, path))
        with suppress(OSError):
            os.makedirs(os.path.dirname(own := os.path.join(target, path)), exist_ok=True)
            os.symlink(os.path.join(code.root, path), own)
    tracked_now = set((git(code.root, "ls-files", "-z") or "").split("\0")) if code.commit else set()
    modules = (
        git(target, "config", "--file", ".gitmodules", "--get-regexp", r"\.path$") if code.commit else None
    )
    for path in (line.partition(" ")[2] for line in (modules or "").splitlines()):
        with suppress(OSError):
            os.rmdir(own := os.path.join(target, path))
            os.symlink(os.path.join(code.root, path), own)
            problems.append(f"the submodule {path} is today's")
    skipped = {os.path.join(code.root, path) for path in (".git", *code.deleted, *tracked_now)} | {
        state_folder()
    }
    _link_data(code.root, target, started, skipped)
    return problems


def _unpack(archive: str, target: str) -> None:
    with tarfile.open(archive) as files:
        for entry in files:
            path = os.path.normpath(os.path.join(target, entry.name))
            if path.startswith(f"{target}/") and (content := files.extractfile(entry)):
                os.makedirs(os.path.dirname(path), exist_ok=True)
                with suppress(FileNotFoundError):
                    os.unlink(path)
                with open(os.open(path, os.O_WRONLY | os.O_CREAT, entry.mode), "wb") as file:
                    file.write(content.read())


def _link_data(source: str, target: str, started: float, skipped: set[str]) -> None:
    """What has changed since the run began is a result, which a link would let the new run overwrite."""
    with suppress(OSError):
        for entry in list(os.scandir(source)):
            own = os.path.join(target, entry.name)
            is_folder = entry.is_dir(follow_symlinks=False)
            if entry.path in skipped or entry.name == "__pycache__" or os.path.islink(own):
                continue
            is_environment = os.path.exists(os.path.join(entry.path, "pyvenv.cfg"))
            if is_folder and not os.listdir(entry.path):
                os.makedirs(own, exist_ok=True)
            elif not os.path.exists(own) and (is_environment or _is_older(entry.path, started)):
                os.makedirs(target, exist_ok=True)
                os.symlink(entry.path, own)
            elif is_folder:
                _link_data(entry.path, own, started, skipped)


def _is_older(path: str, moment: float) -> bool:
    inside = (
        os.path.join(folder, name) for folder, folders, files in os.walk(path) for name in folders + files
    )
    with suppress(OSError):
        return all(os.lstat(one).st_mtime < moment for one in (path, *islice(inside, _MOST_LOOKED_AT)))
    return False
