"""Gives a trial its own folder on an NVMe drive, which goes when the trial does."""

import fcntl
import os
import shutil
import socket
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from autotune.errors import BadInput
from autotune.files import is_writable_folder
from autotune.values import GIB


def allowed_folders(paths: Sequence[Path]) -> tuple[str, ...]:
    """Return each folder as it was typed and with its links followed, since a job may name either."""
    for path in paths:
        if not is_writable_folder(path):
            raise BadInput("--allow-nvme", f"--allow-nvme is {path}, which is not a folder that this user can write to")
        sweep(path)
    return tuple(dict.fromkeys(str(form) for path in paths for form in (path.absolute(), path.resolve())))


def refusal(path: str, allowed: Sequence[str]) -> str | None:
    """The server has compared the names. Only the node can see where links lead."""
    real = Path(path).resolve()
    if not any(real.is_relative_to(Path(each).resolve()) for each in allowed):
        return f"hardware.nvme_path is {path}, which leads outside the folders that this worker allows"
    if not is_writable_folder(real):
        return f"hardware.nvme_path is {path}, which is not a folder that the worker can write to"
    return None


def free_gib(path: Path) -> float:
    return shutil.disk_usage(path).free / GIB


def _prefix() -> str:
    # A lock on a folder is not seen by other hosts that mount it.
    return f"autotune-swap-{socket.gethostname()}+"


@contextmanager
def _locked(folder: Path, mode: int = fcntl.LOCK_EX) -> Iterator[None]:
    handle = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(handle, mode)
        yield
    finally:
        os.close(handle)


def sweep(parent: Path) -> None:
    """Remove what a killed worker left. A folder in use is locked, and the kernel frees a lock with its holder."""
    with _locked(parent):
        for folder in (each for each in parent.iterdir() if each.name.startswith(_prefix())):
            try:
                with _locked(folder, fcntl.LOCK_EX | fcntl.LOCK_NB):
                    shutil.rmtree(folder, ignore_errors=True)
            except OSError:
                continue


@contextmanager
def swap_folder(parent: Path) -> Iterator[Path]:
    sweep(parent)
    with ExitStack() as stack:
        # No sweep may come between making it and locking it.
        with _locked(parent):
            folder = Path(tempfile.mkdtemp(prefix=_prefix(), dir=parent))
            stack.enter_context(_locked(folder))
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        yield folder
