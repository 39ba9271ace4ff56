"""Gives the user's own training script its command line and its settings for one config."""

import re
from collections.abc import Sequence
from typing import Any

from autotune.engines.registry import ENGINES, FILE_ARGUMENTS
from autotune.facts import Machine, Script
from autotune.knobs import Config, show
from autotune.result import Launch
from autotune.spec.command import CHECKPOINTING_FLAGS, PLACEHOLDER, flag_value, is_on, placeholders, without_flag
from autotune.spec.job import Job
from autotune.trainers.frameworks.arguments import ACCUMULATION, MICRO_BATCH
from autotune.trainers.frameworks.trl import PADDING, padding
from autotune.trainers.launch import accelerate_launch, as_flags, decided_arguments, shared_environment
from autotune.trainers.launchers import command, torchrun
from autotune.trainers.loops import lightning_arguments, on_cpu

_KERNEL_ARGUMENTS = ("torch_compile", "use_liger_kernel")
_BATCH_ARGUMENTS = {"micro_batch": MICRO_BATCH, "grad_accum": ACCUMULATION}
_ESCAPED = re.compile(r"\{(\{\w+\})\}")


def filled(words: Sequence[str], config: Config, job: Job, file: str) -> list[str]:
    values = {
        **config.knobs,
        "config": file,
        "global_batch": job.samples_per_step(config),
    }
    texts = {name: show(value) if isinstance(value, bool) else str(value) for name, value in values.items()}
    return [_ESCAPED.sub(r"\1", PLACEHOLDER.sub(lambda found: texts[found[1]], word)) for word in words]


def trainer_settings(config: Config, job: Job, file: str, script: Script, machine: Machine) -> dict[str, Any]:
    """The script's optimizer and schedule stay its own. Its other engines' files and kernels are turned off."""
    name = ENGINES[config.engine].file_name
    decided = {key: file if value == name else value for key, value in decided_arguments(config, job, machine).items()}
    off = {key: False for key in _KERNEL_ARGUMENTS if script.arguments.get(key)}
    padded = padding(config, job, script.arguments.get(PADDING)) if script.by_trl else {}
    return dict.fromkeys(FILE_ARGUMENTS) | off | decided | padded


def script_launch(launch: Launch, config: Config, job: Job, machine: Machine, script: Script) -> Launch:
    """Return the user's own command in place of train.py's."""
    words = filled(job.model.command or (), config, job, launch.file)
    own: dict[str, Any] = {"trainer_arguments": {}, "calls": (), "accelerate_command": None, "python": ""}
    env, launcher = launch.env, torchrun(job)
    if script.trainer:
        words, own["trainer_arguments"], own["calls"] = _under_trainer(words, launch, config, job, machine, script)
    elif script.loop == "accelerate":
        env, launcher = shared_environment(config, job, machine) | on_cpu(config, job), accelerate_launch(config, job)
    elif script.loop == "lightning":
        # Lightning takes these wherever the script passes no value of its own.
        given = {f"PL_TRAINER_{name.upper()}": str(value) for name, value in lightning_arguments(config, job).items()}
        env = env | given
    return launch.model_copy(update=own | {"env": env, "command": command(env, launcher, words)})


def _under_trainer(
    words: list[str], launch: Launch, config: Config, job: Job, machine: Machine, script: Script
) -> tuple[list[str], dict[str, Any], tuple[str, ...]]:
    """Return the script's words, its TrainingArguments, and the lines for those that no flag of its own carries."""
    settings, given = trainer_settings(config, job, launch.file, script, machine), job.model.command or ()
    if flag_value(given, CHECKPOINTING_FLAGS[1]):
        settings[CHECKPOINTING_FLAGS[1]] = settings.pop(CHECKPOINTING_FLAGS[0])
    carried = {argument for knob, argument in _BATCH_ARGUMENTS.items() if knob in placeholders(job)}
    missing = {
        name: value
        for name, value in settings.items()
        if not (name in carried or _sets(flag_value(given, name), value))
        and (value is not None or script.arguments.get(name))
    }
    settings = {name: value for name, value in settings.items() if value is not None}
    if script.reads_arguments:
        for name in missing:
            words = without_flag(words, name)
        flags = as_flags({name: each for name, each in missing.items() if each is not None}, with_true=True)
        return [*words, *flags], settings, launch.calls
    changed = {name: value for name, value in missing.items() if value != script.arguments.get(name)}
    line = f"TrainingArguments(..., {', '.join(f'{name}={value!r}' for name, value in changed.items())})"
    return words, settings, (line,) * bool(changed)


def _sets(given: str | None, value: Any) -> bool:
    return bool(PLACEHOLDER.search(given or "")) or (value is True and is_on(given))
