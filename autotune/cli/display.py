"""Shows results on the terminal."""

import shlex
from collections.abc import Iterable, Sequence
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from autotune.command import BAD_INPUT, FAILED, NOTHING_FITS, plain
from autotune.engines.registry import ENGINES
from autotune.knobs import show
from autotune.local.progress import PURPOSES, origin
from autotune.local.progress import say as say
from autotune.result import Result


def table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a table. A header that starts with > is aligned right."""
    columns = [
        Column(each.lstrip(">"), justify="right" if each[0] == ">" else "left", overflow="fold") for each in headers
    ]
    grid = Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for row in rows:
        grid.add_row(*(Text(plain("" if cell is None else str(cell))) for cell in row))
    console = Console()
    # A file has no width to fit.
    (console if console.is_terminal else Console(width=200)).print(grid)


def figure(value: float | None, digits: int = 0) -> str:
    return "" if value is None else f"{value:,.{digits}f}"


def _value(value: object) -> str:
    return "(absent)" if value is None else show(value)


def show_result(result: Result, out: Path | None = None) -> None:
    best = result.best.number if result.best else None
    if result.trials:
        table(
            (">#", "Config", "State", ">Tokens/s", "Origin", ">Peak GiB", ">Seconds"),
            (
                (
                    f"{'* ' * (trial.number == best)}{trial.number}",
                    f"{trial.config.label} ({PURPOSES[trial.purpose]})".removesuffix(" ()"),
                    trial.state,
                    figure(trial.tokens_per_s),
                    origin(trial) if trial.tokens_per_s or trial.emulated else "",
                    figure(trial.peak_memory_gib, 2),
                    figure(trial.seconds, 1),
                )
                for trial in result.trials
            ),
        )
    say(f"{result.name} ({result.id}): {result.state}" + f", {result.stop_reason}" * bool(result.stop_reason), "bold")
    say(f"Error: {result.error.message}" if result.error else result.explanation, error=bool(result.error))
    if result.error and result.error.log_tail:
        say("The last output, with any traceback or stacks, is in the result's error.log_tail.", "dim", error=True)
    for warning in result.warnings:
        say(f"Warning: {warning}", "yellow")
    if result.best and result.launch:
        if details := result.best.config.details:
            say(f"Knobs: {details}")
        if changes := result.launch.changes:
            rows = ((each.key, _value(each.before), _value(each.after), each.reason) for each in changes)
            table(("Change", "Yours", "Now", "Why"), rows)
        launch = result.launch
        lines = [launch.command]
        if out and launch.file != ENGINES[launch.engine].file_name:
            # A training file names its data from the folder where the user trains.
            lines = [launch.command.replace(f" {shlex.quote(launch.file)}", f" {shlex.quote(str(out / launch.file))}")]
        if launch.calls:
            lines = ["# No flag can carry these, so first put them into your script:", *launch.calls, "# Then:", *lines]
        if launch.needs_own_loop:
            lines = [f"# Train {result.best.config.method} in a loop of your own:", *launch.python.splitlines()]
        say("\n  ".join(("\nLaunch:", *lines)) + "\n")
        if launch.requires:
            say(f"It ran with: {' '.join(f'{name}=={version}' for name, version in launch.requires.items())}", "dim")
        say(f"Not covered: {', '.join(result.not_covered)}.", "dim")
    if result.assumed:
        values = {name: ",".join(v) if isinstance(v, list) else show(v) for name, v in result.assumed.items()}
        say(f"Assumed: {' '.join(f'{name}={value}' for name, value in values.items())}", "dim")


def exit_status(result: Result) -> int:
    if result.error and result.error.kind == "bad_input":
        return BAD_INPUT
    return {"infeasible": NOTHING_FITS, "failed": FAILED, "cancelled": FAILED}.get(result.state, 0)
