"""Reaches Lightning's Trainer, under whichever of its two names a script imports it."""

import importlib
import importlib.util
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from autotune.spec import Job
from autotune_worker.user_code.script import around

QUIET = {
    **dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False),
    **{"num_sanity_val_steps": 0, "limit_val_batches": 0, "fast_dev_run": False},
}
"""With these arguments, a Trainer reports, validates and saves nothing."""
_PACKAGES = {"lightning": "lightning.pytorch", "pytorch_lightning": "pytorch_lightning"}


def used_by(job: Job) -> list[Any]:
    """Return the Lightning packages of a script whose folder mentions one. Importing them takes seconds."""
    words = job.model.command or ()
    script = Path(job.model.folder or "", words[0])
    mentioned = words[0] == "-m" or any(b"lightning" in each.read_bytes() for each in script.parent.glob("*.py"))
    installed = [module for name, module in _PACKAGES.items() if mentioned and importlib.util.find_spec(name)]
    return [importlib.import_module(each) for each in installed]


def without_savers(package: Any, callbacks: Any) -> list[Any]:
    """Leave out the callbacks that need the logger, the progress bar, validation or checkpoints."""
    names = ("Checkpoint", "EarlyStopping", "ProgressBar", "ModelSummary", "LearningRateMonitor", "DeviceStatsMonitor")
    listed = callbacks if isinstance(callbacks, list) else [callbacks] if callbacks else []
    return [each for each in listed if not isinstance(each, tuple(getattr(package.callbacks, name) for name in names))]


def set_arguments(package: Any, settings: dict[str, Any], scratch: Path) -> None:
    """Override the arguments of the script's Trainer, which then runs until it is stopped, in ranks that exist."""
    os.environ["TORCHELASTIC_RUN_ID"] = "autotune"

    @around(package.Trainer, "__init__")
    def _(original: Callable[..., Any], trainer: Any, **given: Any) -> None:
        endless = {"max_steps": -1, "max_epochs": -1, "max_time": None, "default_root_dir": str(scratch)}
        callbacks = without_savers(package, given.get("callbacks"))
        original(trainer, **given | QUIET | endless | settings | {"callbacks": callbacks})
