"""Runs the phases after training steps, in which many jobs first run out of memory."""

import os
import time
from typing import Any

import torch
import torch.distributed as dist
from torch.serialization import save as serialise

from autotune.engines.registry import ENGINES
from autotune_worker.training.group import worst
from autotune_worker.training.models import DTYPES
from autotune_worker.training.recipe import build_model
from autotune_worker.training.runner import Setup

_EVALUATION_BATCHES = 2
_HOLDING_S = 1


@torch.no_grad()
def evaluate(setup: Setup, model: Any, args: Any, kwargs: Any) -> None:
    """Evaluate as Trainer does, with the optimizer's state in place and the last batch's logits still held."""
    precision = setup.job.precision
    autocast = ENGINES[setup.config.engine].uses_autocast(setup.config) and precision != "fp32"
    model.eval()
    for _ in range(_EVALUATION_BATCHES):
        with torch.autocast(setup.device.type, DTYPES[precision] if autocast else None, enabled=autocast):
            _output = model(*args, **kwargs)
    model.train()


def save(state: Any) -> None:
    """Serialise a checkpoint to nowhere, since disk space is not the question."""
    with open(os.devnull, "wb") as nowhere:  # noqa: PTH123
        serialise(state, nowhere)


def load(setup: Setup) -> None:
    """Hold on the host what from_pretrained would, on the same ranks and all at once. A script has loaded already."""
    job, architecture = setup.job, setup.architecture
    loading = ENGINES[setup.config.engine].loading_ranks(setup.config, job, architecture)
    if architecture.script or dist.get_rank() % job.hardware.devices_per_node >= loading or job.model.quantization:
        held = []
    else:
        with torch.device("meta"):
            weights = list(build_model(job, architecture, fp32_trainable=True).parameters())
        held = [torch.ones_like(each, device="cpu") for each in weights * (1 + job.has_reference_model)]
    worst([len(held)])
    # The worker samples the ranks' memory.
    time.sleep(_HOLDING_S)
