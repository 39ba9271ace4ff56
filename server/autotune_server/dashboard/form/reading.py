"""Reads a posted form as a job, or finds what is wrong with it."""

import math
from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

from autotune.configs.text import LINK
from autotune.errors import BadInput
from autotune.jobs.parse import parse_job
from autotune.jobs.spellings import blank_warnings
from autotune.jobs.training_file import is_training_text, job_of_training_file
from autotune.spec import Job
from autotune.values import Device
from autotune_server.dashboard.form.inputs import INPUTS, place_of
from autotune_server.dashboard.form.values import read, read_document, to_data, to_values

PASTED = "job"
"""This is the box for a whole job. While it holds text, it stands in for the other inputs."""


class Mistakes(Exception):
    def __init__(self, messages: dict[str, str]) -> None:
        super().__init__(messages)
        self.messages = messages
        """Each message is under the input that it belongs beside, or under "" if there is none."""


def _of_training_file(text: str, values: Mapping[str, str]) -> dict[str, Any]:
    """The form's hardware says where it runs, and the form's baseline is the DeepSpeed file that it names."""
    hardware = to_data({k: v for k, v in values.items() if k.startswith("hardware.")}).get("hardware", {})
    counts = [hardware.get(name, 1) for name in ("nodes", "devices_per_node")]
    gpus = (
        math.prod(counts)
        if hardware.keys() & {"nodes", "devices_per_node"} and all(type(each) is int for each in counts)
        else None
    )
    named = LINK + own if (own := values.get("baseline.text", "").strip()) else ""
    job = job_of_training_file(text + named, "training.yaml", gpus)
    return job | {"hardware": ({} if gpus else job["hardware"]) | hardware}


def _pasted(values: Mapping[str, str]) -> Any:
    """A job file names its baseline by a path, which a server cannot read, so the form's baseline goes with it."""
    if is_training_text(text := values[PASTED]):
        return _of_training_file(text.replace("\r\n", "\n"), values)
    data = read_document(text, PASTED)
    if isinstance(data, dict) and isinstance(data.get("baseline"), str):
        data["baseline"] = {"file": data["baseline"]}
    if isinstance(data, dict) and values.get("baseline.text", "").strip():
        own = data.get("baseline") or {}
        if isinstance(own, dict) and not own.get("text"):
            data["baseline"] = to_data({k: v for k, v in values.items() if k.startswith("baseline.")})["baseline"]
            data["baseline"] |= {name: value for name, value in own.items() if value}
    return data


def _typed(values: Mapping[str, str]) -> dict[str, Any]:
    """Everything that can be said of the inputs one by one is said at once."""
    messages = {}
    if not any(text.strip() for path, text in values.items() if path.startswith("model.")):
        messages["model.preset"] = "choose a preset, or give the model in one of the other ways"
    for path, given in INPUTS.items():
        if text := values.get(path, "").strip():
            try:
                read(given, text)
            except BadInput as error:
                messages[path] = error.message
        elif given.required:
            messages[path] = f"{path} is required"
    if messages:
        raise Mistakes(messages)
    return to_data(values)


def pasted_warnings(values: Mapping[str, str]) -> list[str]:
    try:
        data = _pasted(values) if values.get(PASTED, "").strip() else None
    except BadInput:
        # Reading the job reports it.
        return []
    return [f"{each}." for each in blank_warnings(data)] if isinstance(data, dict) else []


def read_job(values: Mapping[str, str], default_device: Device) -> Job:
    pasted = bool(values.get(PASTED, "").strip())
    try:
        return parse_job(_pasted(values) if pasted else _typed(values), default_device)
    except BadInput as error:
        place = place_of(error.field)
        raise Mistakes({PASTED if pasted and not place.startswith("baseline.") else place: error.message}) from None


def _well_typed(data: Any, default_device: Device) -> Job:
    """A job that breaks a rule between fields can still be shown, and corrected, field by field."""
    try:
        return parse_job(data, default_device)
    except BadInput as error:
        # It is too deep or too large to write out, or is no mapping.
        if error.field == PASTED:
            raise
        try:
            return Job.model_validate(data)
        except ValidationError:
            raise error from None


def spread_out(values: Mapping[str, str], default_device: Device) -> dict[str, str]:
    """Return the pasted job as the text of each input."""
    if not values.get(PASTED, "").strip():
        raise Mistakes({PASTED: "paste a job here first, or choose its file"})
    try:
        job = _well_typed(_pasted(values), default_device)
    except BadInput as error:
        raise Mistakes({PASTED: error.message}) from None
    lora = to_values({"model": {"lora": job.model.lora.model_dump()}}) if job.model.lora else {}
    return lora | to_values(job.model_dump(exclude_unset=True))
