"""Declares the arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

JobFile = Annotated[Path, typer.Argument(metavar="JOB", help="A job, in YAML or JSON.")]
Out = Annotated[Path, typer.Option(help="The folder for the result. Run again with it to resume.")]
Fresh = Annotated[bool, typer.Option("--fresh", help="Discard the trials already in that folder.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Server = Annotated[str, typer.Option(envvar="AUTOTUNE_SERVER", help="The token comes from AUTOTUNE_TOKEN.")]
