"""Gives the user's own training script its command line and its settings for one config."""

import re
from collections.abc import Sequence
from typing import Any

from autotune.engines.registry import ENGINES, FILE_ARGUMENTS
from autotune.facts import Script
from autotune.knobs import Config, show
from autotune.result import Launch
from autotune.spec.command import CHECKPOINTING_FLAGS, PLACEHOLDER, flag_value, is_on
from autotune.spec.job import Job
from autotune.trainers.launch import as_flags, decided_arguments
from autotune.trainers.launchers import command, torchrun

_ESCAPED = re.compile(r"\{(\{\w+\})\}")


def filled(words: Sequence[str], config: Config, job: Job, file: str) -> list[str]:
    values = {
        **config.knobs,
        "config": file,
        "global_batch": job.samples_per_step(config),
    }
    texts = {name: show(value) if isinstance(value, bool) else str(value) for name, value in values.items()}
    return [_ESCAPED.sub(r"\1", PLACEHOLDER.sub(lambda found: texts[found[1]], word)) for word in words]


def trainer_settings(config: Config, job: Job, file: str) -> dict[str, Any]:
    """The script's optimizer and schedule stay its own. Its other engines' files are turned off."""
    name = ENGINES[config.engine].file_name
    decided = {key: file if value == name else value for key, value in decided_arguments(config, job).items()}
    return dict.fromkeys(FILE_ARGUMENTS) | decided


def script_launch(launch: Launch, config: Config, job: Job, script: Script) -> Launch:
    """Return the user's own command in place of train.py's."""
    words = filled(job.model.command or (), config, job, launch.file)
    settings = trainer_settings(config, job, launch.file) if script.trainer else {}
    settings = {name: value for name, value in settings.items() if value is not None}
    given = job.model.command or ()
    if settings and flag_value(given, CHECKPOINTING_FLAGS[1]):
        settings[CHECKPOINTING_FLAGS[1]] = settings.pop(CHECKPOINTING_FLAGS[0])
    # What the command does not set already. Of a repeated flag, the last counts.
    missing = {name: value for name, value in settings.items() if not _sets(flag_value(given, name), value)}
    calls = launch.calls
    if script.reads_arguments:
        words += as_flags(missing)
    elif missing:
        calls += (f"TrainingArguments(..., {', '.join(f'{name}={value!r}' for name, value in missing.items())})",)
    own = {"command": command(launch.env, torchrun(job), words), "trainer_arguments": settings, "calls": calls}
    return launch.model_copy(update=own | {"accelerate_command": None, "python": ""})


def _sets(given: str | None, value: Any) -> bool:
    return bool(PLACEHOLDER.search(given or "")) or (value is True and is_on(given))
