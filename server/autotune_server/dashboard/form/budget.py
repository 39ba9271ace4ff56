"""Reads the budget with which a job is resumed."""

from collections.abc import Mapping

from pydantic import ValidationError

from autotune.jobs.mistakes import together, type_mistakes
from autotune.jobs.spellings import respell
from autotune.spec import Budget, Job
from autotune_server.dashboard.form.values import to_data
from autotune_server.refusals import Conflict


def changed_budget(job: Job, form: Mapping[str, str]) -> Budget:
    """Return only what the reader changed, so that an old page cannot undo a newer budget."""
    typed = {name: form.get(f"search.{name}", "").strip() for name in Budget.model_fields}
    edited = {name: text for name, text in typed.items() if text and text != form.get(f"shown.{name}")}
    for name in edited:
        if form.get(f"shown.{name}", now := f"{getattr(job.search, name):.15g}") != now:
            raise Conflict(f"search.{name} has meanwhile been set to {now}, so nothing was changed; look again")
    data, ambiguous = respell(to_data({f"search.{name}": text for name, text in edited.items()}))
    if ambiguous:
        raise together(ambiguous)
    try:
        asked = Job.model_validate({"model": {}, "training": job.training} | data).search
    except ValidationError as error:
        raise together(type_mistakes(error)) from None
    return Budget(
        **{name: getattr(asked, name) for name in edited if getattr(asked, name) != getattr(job.search, name)}
    )
