"""`autotune script` tunes a training command as it is typed, with no job file."""

import os
from pathlib import Path
from typing import Annotated

import typer

from autotune import api
from autotune.cli.options import Details, Fresh, MaxMinutes, MaxTrials, Out
from autotune.cli.run import finish
from autotune.jobs.typed_command import take_apart
from autotune.local.script import script_job
from autotune.spec import Budget


def script(
    command: Annotated[
        list[str], typer.Argument(metavar="[LAUNCHER] SCRIPT [ARGUMENTS]...", help="As you run it today.")
    ],
    seq_len: Annotated[
        int | None, typer.Option(help="Tokens in the longest sample. Default: TRL's max_length.")
    ] = None,
    devices: Annotated[
        int | None, typer.Option(min=1, help="Ranks on this machine. Default: the launcher's, or 1.")
    ] = None,
    global_batch: Annotated[int | None, typer.Option(help="Default: the file's limits, else today's.")] = None,
    max_trials: MaxTrials = None,
    max_minutes: MaxMinutes = None,
    trial_timeout: Annotated[float | None, typer.Option(min=1, help="Seconds after which a trial is stopped.")] = None,
    out: Out = Path("out"),
    fresh: Fresh = False,
    details: Details = False,
) -> None:
    """Tune a script for Trainer, TRL, accelerate, Lightning or DeepSpeed. Autotune's options go before the command."""
    typed = take_apart(command)
    os.environ.update(typed.env)
    job = script_job(typed, seq_len, devices, global_batch, trial_timeout or Budget().trial_timeout_s)
    budget = {"max_trials": max_trials, "max_minutes": max_minutes, "trial_timeout_s": trial_timeout}
    job["search"] = job.get("search", {}) | {name: value for name, value in budget.items() if value}
    finish(api.tune(job, out, fresh=fresh, raise_on_error=False), out, details)
