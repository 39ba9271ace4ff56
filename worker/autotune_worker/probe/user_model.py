"""Gives the user's own model to the probe, on the meta device."""

import copy
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import nn
from transformers import PreTrainedModel

from autotune.errors import BadInput
from autotune.facts import Architecture, ModelKind
from autotune.spec import Job
from autotune_worker.probe.architecture import brief
from autotune_worker.probe.script import find_model
from autotune_worker.training.models import AUTO_CLASSES, trainable_dtype
from autotune_worker.user_code import factory


def own_model(job: Job) -> tuple[Architecture, Callable[[bool], Any]]:
    """Return its architecture, and a function that builds it with or without fp32 trainable weights."""
    if job.model.command:
        model, script = find_model(job)
    else:
        model, script = _from_factory(job), None
    if script and script.loop == "lightning":
        model = _inside_lightning(model)
    if not any(each.requires_grad for each in model.parameters()):
        raise BadInput("model", "model has no trainable parameter")
    for part in model.modules():
        # from_pretrained may have put in kernels from the hub, which refuse the meta device whenever the mode changes.
        if getattr(part, "_use_kernels", False) and hasattr(part, "reset_kernels"):
            cast(Any, part).reset_kernels()
    shape = _shape(model)
    kind = _kind(model) if script and "vocab_size" in shape else "own"
    architecture = Architecture(
        config=shape,
        kind=kind,
        block_classes=(),
        parameters=1,
        script=script,
        chunked_head=bool(script and script.by_trl),
    )
    return architecture, lambda fp32_trainable: _meta_twin(model, job, fp32_trainable)


def _inside_lightning(module: Any) -> Any:
    """Return the transformers model that holds all of a LightningModule's weights, or else the module by itself."""
    # Its Trainer cannot be copied.
    module.trainer, count = None, len(list(module.parameters()))
    inner = (each for each in module.modules() if hasattr(getattr(each, "config", None), "model_type"))
    return next((each for each in inner if len(list(each.parameters())) == count), module)


def _from_factory(job: Job) -> nn.Module:
    # Some constructors need real values, as for a schedule of drop rates.
    for device in ("meta", "cpu"):
        try:
            with torch.device(device):
                return factory.build(job)
        except BadInput:
            raise
        except Exception as error:
            cause = error
    raise BadInput("model.factory", f"model.factory failed: {type(cause).__name__}: {brief(cause)}") from cause


def _shape(model: Any) -> dict[str, Any]:
    """Return what `auto` sizes and made-up tokens depend on."""
    config = next(
        (each.config for each in model.modules() if hasattr(getattr(each, "config", None), "model_type")), None
    )
    if not config:
        return {}
    text = config.get_text_config()
    sizes = {name: getattr(text, name, None) for name in ("hidden_size", "hidden_sizes", "vocab_size")}
    return {"model_type": config.model_type, **{name: size for name, size in sizes.items() if size}}


def _kind(model: Any) -> ModelKind:
    base = model.get_base_model() if hasattr(model, "get_base_model") else model
    for kind, auto in AUTO_CLASSES.items():
        known = auto._model_mapping.get(type(getattr(base, "config", None)), None)
        if known and isinstance(base, known):
            return kind
    return "own"


def _meta_twin(model: nn.Module, job: Job, fp32_trainable: bool) -> nn.Module:
    def empty(tensor: torch.Tensor) -> torch.Tensor:
        dtype = trainable_dtype(job, fp32_trainable and tensor.requires_grad)
        return torch.empty_like(tensor.data, device="meta", dtype=dtype if tensor.is_floating_point() else None)

    # Copying through the memo keeps tied weights tied.
    memo: dict[int, Any] = {id(each): nn.Parameter(empty(each), each.requires_grad) for each in model.parameters()}
    memo |= {id(each): empty(each) for each in model.buffers()}
    twin = copy.deepcopy(model, memo)
    for part in (each for each in twin.modules() if isinstance(each, PreTrainedModel)):
        # A forward that a trainer has put in place would still call the real model.
        vars(part).pop("forward", None)
    return twin
