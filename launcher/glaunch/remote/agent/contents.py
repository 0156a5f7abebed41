"""What a path holds, as one string that two machines can compare: its fingerprint."""

import hashlib
import os
import stat

FOLDER = "/"
LINK = "-> "
"""Its target follows. A file's fingerprint is its SHA-256."""


def fingerprint(path: str) -> str | None:
    """`None` if nothing is there, or something that cannot be copied or read."""
    try:
        mode = os.lstat(path).st_mode
        if not stat.S_ISREG(mode):
            return LINK + os.readlink(path) if stat.S_ISLNK(mode) else FOLDER if stat.S_ISDIR(mode) else None
        digest = hashlib.sha256()
        with open(path, "rb") as file:
            while block := file.read(1 << 20):
                digest.update(block)
    except OSError:
        return None
    return digest.hexdigest()


def is_link_or_folder(mark: object) -> bool:
    return isinstance(mark, str) and (mark == FOLDER or mark.startswith(LINK))
