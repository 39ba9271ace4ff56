"""Adds LoRA adapters and freezes the rest of the model."""

import re
import warnings
from typing import Any

import peft

from autotune_worker.switches.freeze import frozen_paths, within
from autotune_worker.switches.step import StepInputs


def apply(model: Any, inputs: StepInputs) -> Any:
    if not (lora := inputs.job.model.lora):
        return model
    targets: str | list[str] = list(lora.targets)
    if len(targets) == 1 and not re.fullmatch(r"[\w.]+", targets[0]):
        # PEFT takes `all-linear` and a regular expression only as one text.
        targets = targets[0]
    frozen = frozen_paths(model, inputs.job)
    more = {
        "exclude_modules": [name for name, _ in model.named_modules() if within(name, frozen)],
        "target_parameters": list(lora.target_parameters),
        "modules_to_save": list(lora.train_also),
    }
    # An engine that is installed separately may bring a PEFT that knows none of these.
    used = {name: value for name, value in more.items() if value}
    config = peft.LoraConfig(
        r=lora.rank, lora_alpha=2 * lora.rank, lora_dropout=lora.dropout, target_modules=targets, **used
    )
    with warnings.catch_warnings(action="ignore"):
        model = peft.get_peft_model(model, config)
    for adapter in (parameter for parameter in model.parameters() if parameter.requires_grad):
        adapter.data = adapter.data.to(inputs.trainable_dtype)
    if inputs.job.model.quantization and next(model.parameters()).is_meta:
        # A trace has ordinary layers in place of bitsandbytes', whose adapters leave the cast to autocast.
        for layer in (each for each in model.modules() if isinstance(each, peft.tuners.lora.LoraLayer)):
            layer.cast_input_dtype_enabled = False
    return model
