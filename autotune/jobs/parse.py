"""Turns plain data into a checked job, or into one error that lists what is wrong with it."""

import copy
import math
from collections.abc import Iterator
from typing import Any

from pydantic import ValidationError

from autotune.cards import check_precision
from autotune.configs.paths import get
from autotune.errors import BadInput
from autotune.jobs.command import adopt_command
from autotune.jobs.fields import SECTIONS as SECTIONS
from autotune.jobs.mistakes import MOST_LISTED, together, type_mistakes
from autotune.jobs.rules import check_job
from autotune.jobs.spellings import respell, usual_key
from autotune.spec.job import Job
from autotune.spec.quantization import adopt_quantization
from autotune.trainers.baseline import adopt_baseline
from autotune.values import Device

MAX_DEPTH = 16
MAX_VALUES = 50_000


def parse_job(data: Any, default_device: Device = "cuda", *, for_review: bool = False) -> Job:
    """Check every rule that the job alone can show. The job keeps track of which fields were left unset.

    `for_review` leaves the card's number types unchecked, since the file under review may yet settle the precision.
    """
    data, mistakes = tidy(data)
    job, wrong = _attempt(data, default_device, for_review)
    if job and not mistakes:
        return job
    named = {each.field for each in mistakes}
    mistakes += [each for each in wrong if usual_key(each.field) not in named]
    raise together([*mistakes, *_further_mistakes(data, [*mistakes, *wrong], default_device, for_review)])


def tidy(data: Any) -> tuple[dict[str, Any], list[BadInput]]:
    """Return the job's data in its usual spelling, and what is ambiguous in it."""
    if not isinstance(data, dict):
        raise BadInput("job", "a job is a mapping with model and training in it; see examples/demo.yaml")
    _check_plain(data)
    return respell(data)


def _attempt(data: dict[str, Any], default_device: Device, for_review: bool) -> tuple[Job | None, list[BadInput]]:
    try:
        job = Job.model_validate(data)
    except ValidationError as error:
        return None, type_mistakes(error)
    try:
        job = adopt_baseline(adopt_command(adopt_quantization(job)))
        check_job(resolved := job.on_default_device(default_device))
        if not for_review:
            check_precision(resolved)
    except BadInput as error:
        return None, [error]
    return job, []


def _further_mistakes(
    data: dict[str, Any], known: list[BadInput], default_device: Device, for_review: bool
) -> Iterator[BadInput]:
    """Find the rules that the rest of the job breaks, by leaving out what is wrong and trying again."""
    rest, named = copy.deepcopy(data), {each.field for each in known}
    # These two depend on nearly every other field, so they cannot be judged while one is wrong.
    _leave_out(rest, "baseline")
    _leave_out(rest, "search.space")
    for _ in range(MOST_LISTED):
        for each in known:
            _leave_out(rest, each.field)
        _add_stand_ins(rest)
        known = _attempt(rest, default_device, for_review)[1]
        if not (known := [each for each in known if each.field not in named]):
            return
        named |= {each.field for each in known}
        yield from (each for each in known if not isinstance(get(data, each.field), dict | None))


def _leave_out(data: dict[str, Any], field: str) -> None:
    path, _, key = field.rpartition(".")
    if isinstance(section := get(data, path) if path else data, dict):
        section.pop(key, None)


def _add_stand_ins(data: dict[str, Any]) -> None:
    """Give each required field that is missing a value which breaks no rule."""
    model, training = data.get("model") or {}, data.setdefault("training", {})
    if isinstance(model, dict) and not model.keys() & {"preset", "hf", "config", "factory", "command"}:
        data["model"] = {key: value for key, value in model.items() if key != "folder"} | {"hf": "any"}
    if isinstance(training, dict):
        counts = (get(data, f"hardware.{key}") for key in ("nodes", "devices_per_node"))
        training.setdefault("global_batch", math.prod(count for count in counts if isinstance(count, int)))
        if "seq_len" not in training:
            training |= {"seq_len": 2, "typical_seq_len": None}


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
            or (isinstance(value, float) and not _is_allowed(value, path))
            or text.encode(errors="replace").decode() != text
        ):
            field = ".".join(path).encode(errors="replace").decode()
            raise BadInput(field, f"{field} must be a finite number, valid text, true, false, a list or a mapping")


def _is_allowed(number: float, path: tuple[str, ...]) -> bool:
    """Only a model's config may hold infinity, as Mamba's does."""
    return math.isfinite(number) or (math.isinf(number) and list(map(usual_key, path[:2])) == ["model", "config"])
