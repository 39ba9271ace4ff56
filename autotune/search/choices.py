"""Lists the values of each knob that a job may try, and refuses those that it names but cannot run."""

from collections.abc import Iterator

from pydantic import TypeAdapter

from autotune.declarations import Context, Knob
from autotune.engines.base import Choices
from autotune.errors import BadInput
from autotune.knobs import IMPLICIT_DEFAULTS, KNOBS, KnobValue, knobs_of, show
from autotune.parallel import Layout
from autotune.trainers.frameworks.registry import FRAMEWORKS
from autotune.values import EngineName

# A loop of the user's own would have to pass these to its Accelerator.
_ONLY_BY_TRAINER = ("ddp_bucket_cap_mb", "sync_each_batch")


def choices_of(engine: EngineName, context: Context) -> Choices:
    search, choices = context.job.search, {}
    for name, knob in knobs_of(engine).items():
        if name in Layout._fields:
            continue
        listed = search.space.values(name)
        usual = tuple(value for value in knob.values(context) if not _lacks(knob, value, context))
        if (script := context.model.script) and script.loop and knob.setting in _ONLY_BY_TRAINER:
            usual = (knob.default,)
        if name in IMPLICIT_DEFAULTS and usual == (knob.default,):
            usual = ()
        if (listed or usual) and context.job.can_set(knob):
            choices[name] = tuple(knob.nearest_first(listed, usual[0])) if listed and usual else listed or usual
    return choices


def _lacks(knob: Knob, value: KnobValue, context: Context) -> str | None:
    if value == knob.default:
        return None
    if (framework := FRAMEWORKS.get(context.job.search.launcher)) and knob.name in framework.lacks:
        return f"a key that {framework.title} does not have"
    if knob.name == "fused_loss" and context.model.chunked_head:
        return knob.obstacle(value, context)
    if knob.edits(value) and context.job.model.own_code:
        return "a model that Autotune builds itself, since it does not edit your code"
    if knob.edits(value) and not context.job.allows_edits:
        return "search.edits: true"
    return knob.obstacle(value, context)


def _named_lacks(knob: Knob, values: list[KnobValue], context: Context) -> Iterator[tuple[KnobValue, str | None]]:
    if knob.name not in IMPLICIT_DEFAULTS:
        # Only an obstacle of its own refuses an explicit knob, and never in a baseline.
        return ((value, knob.obstacle(value, context)) for value in context.job.search.space.values(knob.name))
    # A baseline's values are still as they were typed.
    typed = map(TypeAdapter(knob.type).validate_python, (each for each in values if each is not None))
    return ((value, _lacks(knob, value, context)) for value in typed)


def check_named(context: Context) -> None:
    for name, values in context.job.named_knobs.items():
        for value, lack in _named_lacks(KNOBS[name], values, context):
            if lack:
                field = f"{'search.space' if context.job.search.space.values(name) else 'baseline.config'}.{name}"
                raise BadInput(field, f"{field} holds {show(value)}, which needs {lack}; remove that value")
