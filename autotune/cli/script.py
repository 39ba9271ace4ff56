"""`autotune script` tunes a training command as it is typed after `deepspeed --autotuning`, with no job file."""

from pathlib import Path
from typing import Annotated

import typer

from autotune import api
from autotune.cli.options import Fresh, Out
from autotune.cli.run import finish
from autotune.engines.deepspeed.command import job_of
from autotune.jobs.loading import read_user_file
from autotune.trainers.reading import read


def script(
    command: Annotated[list[str], typer.Argument(metavar="SCRIPT [ARGUMENTS]...", help="With --deepspeed FILE.")],
    seq_len: Annotated[int, typer.Option(help="Tokens in the script's longest sample.")],
    devices: Annotated[int, typer.Option(min=1, help="Ranks on this machine.")] = 1,
    global_batch: Annotated[int | None, typer.Option(help="Default: the file's limits, else today's.")] = None,
    max_trials: int | None = None,
    out: Out = Path("out"),
    fresh: Fresh = False,
) -> None:
    """Tune a training script from the DeepSpeed file that it is given. Autotune's options go before the script."""
    job = job_of(
        command, seq_len, devices, global_batch, lambda path: read(read_user_file(path, "command")[0], str(path))
    )
    finish(api.tune(job | {"search": {"max_trials": max_trials}}, out, fresh=fresh, raise_on_error=False), out)
