"""Moves a pasted job into the form's inputs, which are the only thing that is ever started."""

import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from autotune.configs.text import LINK
from autotune.errors import BadInput
from autotune.jobs.mistakes import together
from autotune.jobs.parse import tidy, wrong_types
from autotune.jobs.spellings import blank_warnings
from autotune.jobs.training_file import NotModelled, is_training_text, job_of_training_file, launch_job_of
from autotune.spec import Job
from autotune_server.dashboard.form.inputs import INPUTS, MODEL_SOURCES
from autotune_server.dashboard.form.values import read_document, to_data, to_values

PASTED = "job"
"""This is the box for a whole job."""
_STAND_INS = {"seq_len": 2, "global_batch": 1}


def filled_in(values: Mapping[str, str]) -> dict[str, str]:
    return {path: values[path] for path in INPUTS if values.get(path, "").strip()}


def merged(values: Mapping[str, str]) -> dict[str, str]:
    """Return the text of each input, with the pasted job laid over what was typed."""
    pasted, typed = _as_values(_pasted(values)), filled_in(values)
    if pasted.keys() & set(MODEL_SOURCES):
        typed = {path: text for path, text in typed.items() if path not in MODEL_SOURCES}
    return typed | pasted


def replaced(before: Mapping[str, str], after: Mapping[str, str]) -> dict[str, str]:
    """Return what was typed in each input to which the pasted job gave another meaning."""
    lost = {path: text for path, text in filled_in(before).items() if _differ(path, text, after.get(path, ""))}
    # The file's name only labels the baseline, and a training file takes the form's baseline into itself.
    lost.pop("baseline.file", None)
    if after.get("baseline.text", "").endswith(LINK + lost.get("baseline.text", "").strip()):
        lost.pop("baseline.text", None)
    return lost


def pasted_warnings(values: Mapping[str, str]) -> list[str]:
    try:
        data = _pasted(values) if values.get(PASTED, "").strip() else None
    except BadInput:
        # Reading the job reports it.
        return []
    return [f"{each}." for each in blank_warnings(data)] if isinstance(data, dict) else []


def _differ(path: str, typed: str, pasted: str) -> bool:
    with suppress(BadInput):
        return tidy(to_data({path: typed.strip()}))[0] != tidy(to_data({path: pasted.strip()}))[0]
    return typed != pasted


def _pasted(values: Mapping[str, str]) -> Any:
    if is_training_text(text := values[PASTED]):
        return _of_training_file(text.replace("\r\n", "\n"), values)
    return read_document(text, PASTED)


def _of_training_file(text: str, values: Mapping[str, str]) -> dict[str, Any]:
    """The form's hardware says where it runs, and the form's baseline is the DeepSpeed file that it names."""
    hardware = tidy(to_data({k: v for k, v in values.items() if k.startswith("hardware.")}))[0].get("hardware", {})
    counts = [hardware.get(name, 1) for name in ("nodes", "devices_per_node")]
    counted = hardware.keys() & {"nodes", "devices_per_node"} and all(type(each) is int for each in counts)
    own = values.get("baseline.text", "").strip()
    # After an earlier paste, the baseline holds that training file too.
    own = own.partition(LINK)[2] if is_training_text(own) else own
    file = text + LINK * bool(own) + own, "training.yaml", math.prod(counts) if counted else None
    try:
        job = job_of_training_file(*file)
    except NotModelled:
        job = launch_job_of(*file)
    settled = ("nodes", "devices_per_node") if counted else ()
    return job | {"hardware": {name: value for name, value in job["hardware"].items() if name not in settled}}


def _as_values(data: Any) -> dict[str, str]:
    """A job that is incomplete, or breaks a rule between fields, can be shown and corrected field by field."""
    whole, ambiguous = tidy(data)
    named = {each.field for each in ambiguous}
    if mistakes := [*ambiguous, *(each for each in wrong_types(whole) if each.field not in named)]:
        raise together(mistakes)
    training = whole.get("training", {})
    own = Job.model_validate(whole | {"model": whole.get("model", {}), "training": _STAND_INS | training})
    lacking = {f"training.{name}" for name in _STAND_INS if name not in training}
    return {path: text for path, text in to_values(own.model_dump(exclude_unset=True)).items() if path not in lacking}
