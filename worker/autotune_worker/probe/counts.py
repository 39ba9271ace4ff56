"""Counts a model's parts, as the engines will hold them."""

from collections import Counter
from typing import Any

import torch

from autotune.edits.apollo import projected
from autotune.facts import TensorGroup
from autotune.spec import Job
from autotune_worker.switches.blocks import block_classes, blocks_of


def _stored(parameter: torch.Tensor) -> int:
    return getattr(parameter, "stored_elements", parameter.numel())


def _untied_embedding_elements(model: Any) -> int:
    try:
        weight = model.get_input_embeddings().weight
    except (AttributeError, NotImplementedError):
        return 0
    uses = sum(each is weight for _, each in model.named_parameters(remove_duplicate=False))
    return int(weight.numel()) if uses == 1 else 0


def projections(model: Any, job: Job) -> dict[str, int]:
    """A projected matrix has two moments along its longer side, and the projection along its shorter."""
    shapes = [each.shape for each in projected(model)] if job.training.optimizer == "apollo" else []
    return {
        "projected_parameters": sum(each.numel() for each in shapes),
        "projected_state": job.training.optimizer_rank * sum(2 * max(each) + min(each) for each in shapes),
    }


def count(model: Any) -> dict[str, Any]:
    classes = block_classes(model)
    blocks = [sum(_stored(each) for each in block.parameters()) for block in blocks_of(model, classes)]
    parameters = list(model.parameters())
    total = sum(_stored(each) for each in parameters)
    embeddings = {each.weight for each in model.modules() if isinstance(each, torch.nn.Embedding)}
    groups = Counter((_stored(each), each.requires_grad) for each in parameters if _stored(each))
    return {
        "parameters": total,
        "trainable_parameters": sum(_stored(each) for each in parameters if each.requires_grad),
        "block_classes": classes,
        "blocks": len(blocks),
        "block_parameters": max(blocks, default=0),
        "root_parameters": max(total - sum(blocks), 0),
        "embedding_parameters": _untied_embedding_elements(model),
        "modules": sum(1 for _ in model.modules()),
        # Like buffers, the scales of quantised weights are whole on every rank.
        "buffer_bytes": sum(each.nbytes for each in model.buffers())
        + sum(getattr(each, "scale_bytes", 0) for each in parameters),
        "packed_away": sum(each.numel() for each in parameters) - total,
        "trainable_embedding_parameters": sum(each.numel() for each in embeddings if each.requires_grad),
        "expert_classes": tuple(
            sorted({type(each).__name__ for each in model.modules() if "experts" in each._modules} - {*classes})
        ),
        "tensors": tuple(TensorGroup(elements=size, count=n, trainable=grad) for (size, grad), n in groups.items()),
    }
