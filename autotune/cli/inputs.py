"""Reads a job file, and asks the worker's code about this machine and the model."""

import json
import subprocess
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from autotune.errors import BadInput, Failure
from autotune.hub import fetch_config, read_config
from autotune.processes import die_with_parent
from autotune.spec import parse_job, read_document
from autotune.values import Device

JobFile = Annotated[Path, typer.Argument(metavar="JOB", help="A job, in YAML or JSON.")]


def load_job(path: Path, default_device: Device = "cuda") -> dict[str, Any]:
    """The checked job as plain data. A hub id or folder is replaced by its config, so workers need neither."""
    job = parse_job(read_document(path), default_device)
    data = job.model_dump(mode="json", exclude_unset=True)
    if name := job.model.hf:
        del data["model"]["hf"]
        data["name"], data["model"]["config"] = job.title, _resolve(name, path.parent)
        parse_job(data, default_device)
    return data


def _resolve(name: str, beside: Path) -> dict[str, Any]:
    for base in (beside, Path()):
        place = base / Path(name).expanduser()
        if place.exists():
            return read_config(place / "config.json" if place.is_dir() else place)
    if name.startswith(("/", ".", "~")):
        raise BadInput("model.hf", f"model.hf is {name}, which does not exist; name a folder with a config.json")
    return fetch_config(name)


def ask_worker(question: str, argument: Any) -> Any:
    """In a child process, since only the worker's package knows torch and the cards."""
    child = subprocess.run(
        [sys.executable, "-P", "-m", "autotune_worker.inquiry", question],
        input=json.dumps(argument),
        capture_output=True,
        text=True,
        preexec_fn=die_with_parent,
    )
    if child.returncode:
        raise Failure(f"the probe failed: {child.stderr[-1500:]}")
    reply = json.loads(child.stdout.splitlines()[-1])
    if "bad_input" in reply:
        raise BadInput(*reply["bad_input"])
    return reply["answer"]
