"""Tells a full disk by writing to it, which also shows a spent quota and a lack of inodes."""

import errno
import os
import tempfile
from collections.abc import Iterable
from pathlib import Path

from autotune.errors import Failure
from autotune.files import describe_disk

_FULL = (errno.ENOSPC, errno.EDQUOT)
# More than a transaction of the database takes, with its journal.
_NEEDED_BYTES = 2**19


def raise_if_full(error: OSError, folder: Path, then: str = "") -> None:
    if error.errno in _FULL:
        raise Failure(
            f"the disk is full ({error.strerror}): free some space for {describe_disk(folder)}{then}"
        ) from None


def require_room(folders: Iterable[Path]) -> None:
    for folder in folders:
        try:
            with tempfile.TemporaryFile(dir=folder) as file:
                # Random, since some file systems store zeros in no room at all.
                file.write(os.urandom(_NEEDED_BYTES))
        except OSError as error:
            raise_if_full(error, folder, ", and run the same command again")
