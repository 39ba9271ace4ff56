"""Runs the phases after training steps, in which many jobs first run out of memory."""

import os
from typing import Any

import torch
from torch.serialization import save as serialise

_EVALUATION_BATCHES = 2


@torch.no_grad()
def evaluate(model: Any, args: Any, kwargs: Any) -> None:
    """Evaluate as Trainer does, with the optimizer's state in place and the last batch's logits still held."""
    model.eval()
    for _ in range(_EVALUATION_BATCHES):
        _output = model(*args, **kwargs)
    model.train()


def save(state: Any) -> None:
    """Serialise a checkpoint to nowhere, since disk space is not the question."""
    with open(os.devnull, "wb") as nowhere:  # noqa: PTH123
        serialise(state, nowhere)
