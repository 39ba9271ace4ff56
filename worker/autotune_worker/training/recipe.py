"""Prepares a model in one order for every engine and for the probe. The engine's runner then compiles and shards it."""

from typing import Any

import torch

from autotune.facts import Architecture
from autotune.knobs import Config, KnobValue
from autotune.spec import Job
from autotune_worker.switches import checkpointing, edits, liger, lora
from autotune_worker.switches.step import StepInputs
from autotune_worker.training.models import DTYPES, base_model

STEPS = (lora.apply, liger.apply, checkpointing.apply, edits.apply)


def prepare_model(
    model: Any, job: Job, knobs: dict[str, KnobValue], *, fp32_trainable: bool, **recompute_options: Any
) -> Any:
    inputs = StepInputs(job, knobs, torch.float32 if fp32_trainable else DTYPES[job.precision], recompute_options)
    for step in STEPS:
        model = step(model, inputs)
    return model.train()


def build_model(
    job: Job, architecture: Architecture, config: Config | None = None, *, fp32_trainable: bool = False
) -> Any:
    """Return the job's model on the current default device, with the config's switches applied."""
    model = base_model(job, architecture, fp32_trainable=fp32_trainable)
    return prepare_model(model, job, config.knobs if config else {}, fp32_trainable=fp32_trainable)
