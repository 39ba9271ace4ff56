"""The phases after training steps, in which many jobs first run out of memory."""

import os
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict
from torch.serialization import save as serialise

_EVALUATION_BATCHES = 2


@torch.no_grad()
def evaluate(model: Any, args: Any, kwargs: Any) -> None:
    """With the optimizer's state in place, and the logits of one batch still held during the next, as in Trainer."""
    model.eval()
    for _ in range(_EVALUATION_BATCHES):
        _output = model(*args, **kwargs)
    model.train()


def save(model: Any, optimizer: Any) -> None:
    """Gathers and serialises what Trainer's checkpoint holds, but to nowhere: disk space is not the question."""
    if hasattr(model, "zero_optimization_stage"):
        sharded = model.zero_optimization_stage() == 3
        weights = model._zero3_consolidated_16bit_state_dict() if sharded else model.module.state_dict()
        state = weights if dist.get_rank() == 0 else None, optimizer.state_dict()
    elif hasattr(model, "chunk_manager"):
        state = model.state_dict(), optimizer.state_dict()
    else:
        state = get_state_dict(model, optimizer, options=StateDictOptions(full_state_dict=True, cpu_offload=True))
    with open(os.devnull, "wb") as nowhere:  # noqa: PTH123
        serialise(state, nowhere)
