"""Divides a config between the user's command and the edits that `autotune launch` makes in its processes."""

import shlex

from autotune.knobs import KNOBS, Config
from autotune.protocol import Edits
from autotune.result import Launch
from autotune.spec.job import Job
from autotune.trainers.commands import take_apart


def edited_knobs(config: Config) -> dict[str, object]:
    knobs = {name: value for name, value in config.knobs.items() if KNOBS[name].by_launch and KNOBS[name].edits(value)}
    # Trainer's flag would compile for one shape, and then again.
    return knobs | {"compile": config.compile} if config.passes.are_cut and config.compile == "blocks" else knobs


def flags_of(config: Config) -> Config:
    """Return the part of the config that the command itself carries."""
    edited = edited_knobs(config)
    return Config.model_validate({name: value for name, value in config.knobs.items() if name not in edited})


def edits_of(config: Config, job: Job, launch: Launch) -> Edits:
    return Edits(
        knobs=edited_knobs(config), arguments=launch.in_code, ranks=job.hardware.ranks, seq_len=job.training.seq_len
    )


def with_edits(launch: Launch, edits: Edits) -> Launch:
    """Return the launch with a command that carries its edits, so that it needs no folder."""
    command = take_apart(shlex.split(launch.command))
    words = ("autotune", "launch", "--edits", edits.model_dump_json(exclude_defaults=True), "--", *command.launcher)
    return launch.model_copy(update={"command": command._replace(launcher=words).line, "edits": edits, "calls": ()})
