"""Tells whether a file or a folder has changed since a job read it."""

import hashlib
from pathlib import Path

# A larger file goes by its size and its time, since weights and data sets take long to read.
_LARGEST_READ = 8 * 2**20


def stamp(path: Path) -> str:
    """Return a text that changes with a file's contents or a folder's names. It is empty if the path cannot be read."""
    try:
        if path.is_dir():
            seen = repr(sorted(entry.name for entry in path.iterdir() if entry.name != "__pycache__")).encode()
        elif (status := path.stat()).st_size <= _LARGEST_READ and path.is_file():
            seen = path.read_bytes()
        else:
            seen = f"{status.st_size} {status.st_mtime_ns}".encode()
    except OSError:
        return ""
    return hashlib.sha256(seen).hexdigest()[:16]
