"""Turns on quantisation-aware training, by the function that a user's script calls."""

import importlib
from typing import Any

from autotune.errors import BadInput
from autotune_worker.switches.step import StepInputs


def apply(model: Any, inputs: StepInputs) -> Any:
    if not (qat := inputs.job.model.qat):
        return model
    try:
        edit = importlib.import_module("autotune.edits.qat")
    except ImportError as error:
        raise BadInput("model.qat", f"model.qat needs torchao 0.17 or later ({error}); install that") from None
    for name, layer in edit.rounded_layers(model, qat.head).items():
        if layer.in_features % qat.block:
            problem = f"model.qat rounds groups of {qat.block}, which do not divide the {layer.in_features} inputs"
            raise BadInput("model.qat", f"{problem} of {name}; use an int4 scheme with a group_size that does")
    edit.fake_quantise(model, qat.scheme, qat.group_size, qat.head)
    return model
