"""Makes each block recompute its activations in backward."""

import warnings
from functools import partial
from typing import Any

from torch.utils.checkpoint import checkpoint

from autotune.switches.checkpointing import options as refinements
from autotune_worker.switches.blocks import block_classes, blocks_of
from autotune_worker.switches.step import StepInputs


def is_on(model: Any) -> bool:
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        return bool(getattr(model, "is_gradient_checkpointing", False))


def apply(model: Any, inputs: StepInputs) -> Any:
    # A script may have turned it on for good, and then it still needs the probe's options.
    if not (inputs.knobs.get("activation_checkpointing") or is_on(model)):
        return model
    options = {"use_reentrant": inputs.job.training.reentrant_checkpointing, **inputs.recompute_options}
    if inputs.job.model.factory:
        for block in blocks_of(model, block_classes(model)):
            block.forward = partial(checkpoint, block.forward, **options)
        return model
    # The older name is the one that every supported release has.
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        model.gradient_checkpointing_enable(gradient_checkpointing_kwargs=options, **refinements(inputs.knobs))
    if not inputs.job.training.checkpoint_frozen:
        _spare_frozen_blocks(model)
    return model


def _spare_frozen_blocks(model: Any) -> None:
    """Backward then ends at the first block that trains, but a frozen block after that keeps all its activations."""
    model.disable_input_require_grads()
    blocks: list[Any] = blocks_of(model, block_classes(model))
    for block in blocks:
        if any(each.requires_grad for each in block.parameters()):
            block._gradient_checkpointing_func = partial(_from_own_input, block._gradient_checkpointing_func)
        else:
            block.gradient_checkpointing = False


def _from_own_input(checkpointed: Any, function: Any, hidden: Any, *others: Any, **options: Any) -> Any:
    # A re-entrant checkpoint gives no gradients unless one of its inputs asks for one.
    return checkpointed(function, hidden.requires_grad_(), *others, **options)
