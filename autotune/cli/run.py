"""`autotune run` runs a whole job on this machine."""

from pathlib import Path
from typing import Annotated, NoReturn

import typer

from autotune import api
from autotune.cli import display
from autotune.cli.options import Fresh, Gpus, JobFile, MaxMinutes, MaxTrials, Out, on_gpus
from autotune.result import Result


def run(
    job_file: JobFile,
    out: Out = Path("out"),
    fresh: Fresh = False,
    gpus: Gpus = None,
    max_trials: MaxTrials = None,
    max_minutes: MaxMinutes = None,
    ranks_per_device: Annotated[
        int, typer.Option(min=1, max=16, help="Let ranks share a device, to try multi-rank configs. Times mean little.")
    ] = 1,
) -> None:
    """Run a job on this machine, and write its result and config files."""
    job = on_gpus(job_file, gpus, max_trials=max_trials, max_minutes=max_minutes)
    finish(api.tune(job, out, fresh=fresh, ranks_per_device=ranks_per_device, raise_on_error=False), out)


def finish(result: Result, out: Path | None) -> NoReturn:
    display.show_result(result, out)
    if out:
        display.say(f"Wrote {', '.join(('result.json', 'report.html', *result.files))} to {out}")
    raise typer.Exit(display.exit_status(result))
