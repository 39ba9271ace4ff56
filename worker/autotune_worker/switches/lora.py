"""Adds LoRA adapters and freezes the rest of the model."""

import warnings
from typing import Any

import peft

from autotune_worker.switches.step import StepInputs


def apply(model: Any, inputs: StepInputs) -> Any:
    if not (lora := inputs.job.model.lora):
        return model
    targets = "all-linear" if lora.targets == ("all-linear",) else list(lora.targets)
    with warnings.catch_warnings(action="ignore"):
        model = peft.get_peft_model(
            model, peft.LoraConfig(r=lora.rank, lora_alpha=2 * lora.rank, target_modules=targets)
        )
    for adapter in (parameter for parameter in model.parameters() if parameter.requires_grad):
        adapter.data = adapter.data.to(inputs.trainable_dtype)
    return model
