"""Applies those of a config's knobs that need an edit to the user's script."""

import warnings
from typing import Any

from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.trainer_utils import unwrap_peft_model

from autotune.declarations import KnobValues
from autotune.edits.chunked_loss import fuse_loss
from autotune.switches.checkpointing import options


def checkpointing_layers(model: Any) -> list[Any]:
    return [each for each in model.modules() if isinstance(each, GradientCheckpointingLayer)]


def edit(model: Any, knobs: KnobValues) -> None:
    if knobs.get("fused_loss") == "chunked":
        fuse_loss(unwrap_peft_model(model))
    if count := knobs.get("checkpoint_blocks"):
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            model.gradient_checkpointing_enable({"use_reentrant": False}, **options(knobs))
        # The last blocks keep their activations, since backward frees those before it recomputes any.
        for layer in checkpointing_layers(model)[count:]:
            layer.gradient_checkpointing = False
