"""Declares activation checkpointing. Its cost needs no formula, since the probe traces the model both ways."""

from autotune.declarations import Knob

KNOB = Knob(
    "activation_checkpointing",
    bool,
    "Recompute each block's activations in backward.",
    raised="Recomputing activations frees memory",
    lowered="Activations fit, so none is recomputed",
    values=lambda context: (False, True) if context.model.checkpointed else (False,),
    default=False,
    in_first_release=True,
    keys=("activation_checkpointing",),
    setting="gradient_checkpointing",
    label=lambda on: "checkpointing" if on else "",
    arguments=lambda on: {"gradient_checkpointing": on},
)
