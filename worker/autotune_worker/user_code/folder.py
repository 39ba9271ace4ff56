"""Enters the folder in which the user's code runs."""

import os
import sys
from pathlib import Path

from autotune.errors import BadInput
from autotune.spec import Job


def enter_folder(job: Job) -> None:
    """Relative paths and imports then mean what they mean to the user."""
    if folder := job.model.folder:
        if not Path(folder).is_dir():
            problem = f"model.folder is {folder}, which the worker does not have; put your code where workers see it"
            raise BadInput("model.folder", problem)
        os.chdir(folder)
    if (here := str(Path.cwd())) not in sys.path:
        sys.path.insert(0, here)
