"""Turns plain data into a checked job, or into one message about the first thing wrong with it."""

import json
import math
from collections.abc import Iterator
from typing import Any

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from autotune.errors import BadInput, suggest
from autotune.jobs.command import adopt_command
from autotune.jobs.rules import OWN_CODE, check_job
from autotune.spec import job as fields
from autotune.spec.job import Job
from autotune.trainers.baseline import adopt_baseline
from autotune.values import Device

MAX_DEPTH = 16
MAX_VALUES = 50_000

SECTIONS: dict[str, type[BaseModel]] = {
    "": Job,
    "model": fields.Model,
    "model.lora": fields.Lora,
    "training": fields.Training,
    "training.global_batch": fields.BatchRange,
    "hardware": fields.Hardware,
    "hardware.card": fields.CardFigures,
    "hardware.emulate": fields.Emulate,
    "search": fields.Search,
    "search.space": fields.Listed,
    "baseline": fields.Baseline,
}
# Settings that change memory. Ignoring one would make "it fits" untrue.
_CHANGES_MEMORY = {
    "quantised weights": ("quantiz", "quantis", "load_in_", "qlora", "bnb_"),
    "a fused loss": ("fused_loss", "liger", "fused_cross", "cut_cross"),
    "token batching": ("max_tokens", "token_batch", "tokens_per_batch"),
}


def parse_job(data: Any, default_device: Device = "cuda") -> Job:
    """Check every rule that the job alone can show. The job keeps track of which fields were left unset."""
    if not isinstance(data, dict):
        raise BadInput("job", "a job is a mapping with model and training in it; see examples/demo.yaml")
    _check_plain(data)
    try:
        job = Job.model_validate(_without_blanks(data))
    except ValidationError as error:
        # A misspelt key also shows as a missing one; the misspelling is the cause.
        raise _explain(min(error.errors(), key=lambda item: item["type"] != "extra_forbidden")) from None
    job = adopt_baseline(adopt_command(job))
    check_job(job.on_default_device(default_device))
    return job


def _without_blanks(data: dict[str, Any], path: str = "") -> dict[str, Any]:
    """A key with nothing after it, as when its lines are commented out, counts as left out."""
    kept = {}
    for key, value in data.items():
        inner = f"{path}.{key}".lstrip(".")
        if isinstance(value, dict) and inner in SECTIONS:
            kept[key] = _without_blanks(value, inner)
        elif inner == "hardware.nvme_path" and value is False:
            continue
        elif value is not None or key not in SECTIONS[path].model_fields:
            kept[key] = value
    return kept


def _walk(value: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    yield path, value
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _walk(item, (*path, str(key)))


def _check_plain(data: dict[str, Any]) -> None:
    for count, (path, value) in enumerate(_walk(data)):
        if len(path) > MAX_DEPTH or count > MAX_VALUES:
            raise BadInput("job", f"a job may nest {MAX_DEPTH} levels deep and hold {MAX_VALUES:,} values at most")
        text = "".join((*path[-1:], value if isinstance(value, str) else ""))
        if (
            not isinstance(value, dict | list | str | int | float | None)
            or (isinstance(value, float) and not math.isfinite(value))
            or text.encode(errors="replace").decode() != text
        ):
            field = ".".join(path).encode(errors="replace").decode()
            raise BadInput(field, f"{field} must be a finite number, valid text, true, false, a list or a mapping")


def _explain(error: ErrorDetails) -> BadInput:
    parts = [part for part in error["loc"] if isinstance(part, str) and not part.startswith("(")]
    field, given = ".".join(parts) or "job", error["input"]
    if error["type"] == "extra_forbidden":
        return BadInput(field, f"{field} {_unknown_key(field, '.'.join(parts[:-1]), parts[-1])}")
    if error["type"] == "missing" and field.startswith("hardware.emulate.profile"):
        return BadInput(field, f"{field} is missing; give a profile that `autotune-worker links` saved")
    if error["type"] == "missing":
        return BadInput(field, f"{field} is missing; a job needs model, training.seq_len and training.global_batch")
    if error["type"] in ("model_type", "dict_type"):
        keys = SECTIONS[field].model_fields if field in SECTIONS else ["model_type"]
        rule = f"it must be a mapping, with keys such as {next(iter(keys))}"
    elif error["type"] == "tuple_type":
        rule = "it must be a list, such as [train.py, --bf16]"
    elif error["type"] == "too_short":
        rule = "it needs at least one value; add one, or remove the key"
    elif error["type"] == "string_pattern_mismatch":
        rule = "it must be one line of text"
    elif error["type"] in ("int_parsing", "int_type", "int_from_float"):
        rule = "it must be a whole number, written like 1024 or 2e8"
    else:
        rule = error["msg"].removeprefix("Value error, ").replace("Input should", "it must").replace("'", "")
    return BadInput(field, f"{field} is {json.dumps(given, ensure_ascii=False)[:80]}, but {rule}")


def _unknown_key(field: str, section: str, key: str) -> str:
    if field == "search.space.grad_accum":
        return "is derived from the global batch; list micro_batch in its place"
    for feature, words in _CHANGES_MEMORY.items():
        if any(word in key.lower() for word in words):
            return f"asks for {feature}, {OWN_CODE}"
    for path, model in SECTIONS.items():
        if key in model.model_fields:
            return f"is in the wrong place; move it to {f'{path}.{key}'.lstrip('.')}"
    return f"is not a known key; {suggest(key, SECTIONS[section].model_fields)}"
