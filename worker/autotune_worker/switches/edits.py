"""Makes the edits that `autotune.apply` makes in a user's script."""

import pkgutil
from typing import Any

from autotune.knobs import KNOBS
from autotune_worker.switches.step import StepInputs


def apply(model: Any, inputs: StepInputs) -> Any:
    if any(KNOBS[name].edits(value) for name, value in inputs.knobs.items()):
        pkgutil.resolve_name("autotune.edits.model:edit")(model, inputs.knobs)
    return model
