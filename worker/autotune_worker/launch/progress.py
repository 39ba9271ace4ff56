"""Lets a rank say what it is doing, so that the launcher knows that much of a rank that never reports."""

import pickle
from dataclasses import dataclass
from pathlib import Path

_file: Path | None = None


@dataclass(frozen=True)
class Progress:
    doing: str = ""
    """This completes the words "the ranks were"."""
    step_s: float = 0
    """The training steps so far show that a whole one takes at least this long."""
    step_share: float = 0
    """A whole step takes at least this share of the time for which the present one has run."""


def keep_in(path: Path) -> None:
    global _file
    _file = path


def note(progress: Progress) -> None:
    """Outside a rank there is nobody to tell, and this does nothing."""
    if _file:
        (draft := _file.with_suffix(".draft")).write_bytes(pickle.dumps(progress))
        draft.rename(_file)


def read(path: Path) -> Progress:
    return pickle.loads(path.read_bytes()) if path.exists() else Progress()
