"""Divides a model's layers or experts among ranks and shards it, by transformers' own plans."""

from typing import Any

import torch
from transformers.distributed import DistributedConfig


def distribute(model: Any, arguments: dict[str, Any]) -> None:
    """Do to a model that is already built what from_pretrained does with a DistributedConfig of these arguments."""
    if model.is_distributed_loading_by_transformers:
        return
    config, _, mesh = model.prepare_distribute_model(DistributedConfig(**arguments))
    head = model.get_output_embeddings()
    if head.weight is model.get_input_embeddings().weight:
        # from_pretrained ties them only after dividing each.
        head.weight = torch.nn.Parameter(head.weight.data)
    model.maybe_distribute_model(model, config, mesh)
    model.tie_weights()
