"""Builds a model with random weights, and its optimizer."""

from typing import Any

import torch
import transformers
from torch import nn

from autotune.facts import Architecture, ModelKind
from autotune.spec import Job
from autotune.spec.floats import decode_floats
from autotune.values import Precision
from autotune_worker.user_code import factory

LEARNING_RATE = 1e-6
DTYPES: dict[Precision, torch.dtype] = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
# An engine that is installed separately may bring transformers 4.
_DTYPE_ARGUMENT = "torch_dtype" if transformers.__version__.startswith("4.") else "dtype"
AUTO_CLASSES: dict[ModelKind, Any] = {
    "causal": transformers.AutoModelForCausalLM,
    "masked": transformers.AutoModelForMaskedLM,
    "encoder_decoder": transformers.AutoModelForSeq2SeqLM,
}


def make_config(settings: dict[str, Any]) -> Any:
    config = transformers.CONFIG_MAPPING[settings["model_type"]].from_dict(decode_floats(settings))
    # As Trainer does. A key-value cache would only take memory.
    config.use_cache = False
    config.get_text_config().use_cache = False
    return config


def base_model(job: Job, architecture: Architecture, *, fp32_trainable: bool) -> Any:
    """Build it on the current default device. Weights that will be frozen are always in the compute type."""
    dtype = torch.float32 if fp32_trainable and not job.model.lora else DTYPES[job.precision]
    torch.manual_seed(job.search.seed)
    if job.model.factory:
        return factory.build(job).to(dtype)
    return AUTO_CLASSES[architecture.kind].from_config(
        make_config(architecture.config),
        **{_DTYPE_ARGUMENT: dtype},
        attn_implementation=job.model.attention,
        trust_remote_code=False,
    )


def make_optimizer(job: Job, model: nn.Module) -> torch.optim.Optimizer:
    """Make it as Trainer does by default. The rate is small so that random data cannot throw a trial off."""
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    match job.training.optimizer:
        case "sgd":
            return torch.optim.SGD(parameters, lr=LEARNING_RATE)
        case "adafactor":
            optimizer: torch.optim.Optimizer = transformers.Adafactor(
                parameters, lr=LEARNING_RATE, scale_parameter=False, relative_step=False
            )
            return optimizer
        case name:
            adam = torch.optim.AdamW if name == "adamw" else torch.optim.Adam
            return adam(parameters, lr=LEARNING_RATE, weight_decay=0.0, fused=True)
