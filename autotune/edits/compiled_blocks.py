"""Compiles a model's repeated blocks in place, once for all lengths. Evaluation stays eager."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import MethodType
from typing import Any

import torch
from torch.fx.experimental import _config as shapes_config
from transformers.modeling_layers import GradientCheckpointingLayer

from autotune.edits.model import checkpointing_layers

# Later releases of transformers checkpoint inside a block's forward, and earlier ones around it.
_CHECKPOINTS_IN_FORWARD = "__call__" not in vars(GradientCheckpointingLayer)
# This fusion holds only for a range of lengths, and a pass outside it would compile again.
_UNWANTED = {"triton.mix_order_reduction"}


@functools.cache
def _compiled(kind: Any) -> Callable[..., Any]:
    forward = kind.forward.__wrapped__ if _CHECKPOINTS_IN_FORWARD else kind.forward
    options: dict[str, Any] = dict.fromkeys(_UNWANTED.intersection(torch._inductor.list_options()), False)
    return torch.compile(forward, dynamic=True, options=options)


def _forward(block: Any, hidden: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    if not block.training:
        return type(block).forward(block, hidden, *args, **kwargs)
    compiled = functools.partial(_compiled(block.__class__), block, **kwargs)
    if not torch.is_grad_enabled():
        return compiled(hidden, *args)
    if not hidden.requires_grad and any(parameter.requires_grad for parameter in block.parameters()):
        # After a frozen embedding, the first block would need a graph of its own.
        hidden = hidden.detach().requires_grad_()
    if _CHECKPOINTS_IN_FORWARD and block.gradient_checkpointing:
        return block._gradient_checkpointing_func(compiled, hidden, *args)
    return compiled(hidden, *args)


@contextmanager
def compiled_blocks(model: Any) -> Iterator[None]:
    blocks = [block for block in checkpointing_layers(model) if "forward" not in vars(block)]
    for block in blocks:
        # As a method, it follows a copy of the model, such as a moving average.
        block.forward = MethodType(_forward, block)
    # Symbolic floats would make tracing start over, and sizes that are equal by chance would be taken as one.
    own_sizes = shapes_config.patch(use_duck_shape=False)  # type: ignore[attr-defined]
    with torch._dynamo.config.patch(specialize_float=True), own_sizes:
        try:
            yield
        finally:
            for block in blocks:
                del block.forward
