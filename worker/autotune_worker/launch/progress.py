"""Lets a rank say what it is doing, so that the launcher knows that much of a rank that never reports."""

import json
from dataclasses import astuple, dataclass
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
        # Replacing a file makes ext4 go to the disk. That pause would slow the steps of a baseline alone.
        with _file.open("a") as file:
            file.write(json.dumps(astuple(progress)) + "\n")


def read(path: Path) -> Progress:
    # The last line may not be complete yet.
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return Progress(*json.loads(lines[-1])) if lines else Progress()
