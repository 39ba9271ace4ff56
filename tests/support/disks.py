"""Fills a small disk."""

import pytest


def fill(disk):
    with pytest.raises(OSError, match="No space left"):
        (disk / "filler").write_bytes(bytes(64 * 2**20))
    return disk / "filler"
