"""Converts the Linear layers to float8, by the function that accelerate calls."""

from typing import Any

import accelerate.utils

from autotune_worker.switches.step import StepInputs


def apply(model: Any, inputs: StepInputs) -> Any:
    if inputs.knobs.get("float8"):
        recipe = accelerate.utils.AORecipeKwargs(enable_fsdp_float8_all_gather=False)
        accelerate.utils.convert_model_to_fp8_ao(model, recipe.config)
    return model
