"""Writes files so that a reader sees them whole or not at all, and locks them."""

import fcntl
import os
from pathlib import Path
from typing import TextIO


def write_atomically(path: Path, text: str) -> None:
    draft = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        with draft.open("w", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def is_writable_folder(path: Path) -> bool:
    return path.is_dir() and os.access(path, os.W_OK)


def try_lock(path: Path) -> TextIO | None:
    """Return the open file that holds this lock until it is closed, or None if another process holds the lock."""
    file = path.open("a")
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        return None
    return file
