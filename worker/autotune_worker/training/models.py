"""Builds a transformers model with random weights, with LoRA and checkpointing as asked."""

import copy
import warnings
from typing import Any

import peft
import torch
import transformers
from torch import nn

from autotune.facts import Architecture, ModelKind
from autotune.spec import Job
from autotune.values import Precision
from autotune_worker.user_code import factory

LEARNING_RATE = 1e-6
DTYPES: dict[Precision, torch.dtype] = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
# Colossal-AI's trials have transformers 4.
_DTYPE_ARGUMENT = "torch_dtype" if transformers.__version__.startswith("4.") else "dtype"
AUTO_CLASSES: dict[ModelKind, Any] = {
    "causal": transformers.AutoModelForCausalLM,
    "masked": transformers.AutoModelForMaskedLM,
    "encoder_decoder": transformers.AutoModelForSeq2SeqLM,
}


def make_config(settings: dict[str, Any]) -> Any:
    config = transformers.CONFIG_MAPPING[settings["model_type"]].from_dict(copy.deepcopy(settings))
    # As Trainer does. A key-value cache would only take memory.
    config.use_cache = False
    config.get_text_config().use_cache = False
    return config


def build_model(job: Job, architecture: Architecture, *, fp32_trainable: bool = False) -> Any:
    """On the current default device. Frozen weights are always in the compute type."""
    lora, compute = job.model.lora, DTYPES[job.precision]
    torch.manual_seed(job.search.seed)
    if job.model.factory:
        own = factory.build(job).train()
        return own.float() if fp32_trainable else own.to(compute)
    model = AUTO_CLASSES[architecture.kind].from_config(
        make_config(architecture.config),
        **{_DTYPE_ARGUMENT: torch.float32 if fp32_trainable and not lora else compute},
        attn_implementation=job.model.attention,
        trust_remote_code=False,
    )
    if lora:
        targets = "all-linear" if lora.targets == ("all-linear",) else list(lora.targets)
        settings = peft.LoraConfig(r=lora.rank, lora_alpha=2 * lora.rank, target_modules=targets)
        with warnings.catch_warnings(action="ignore"):
            model = peft.get_peft_model(model, settings)
        for adapter in (parameter for parameter in model.parameters() if parameter.requires_grad):
            adapter.data = adapter.data.to(torch.float32 if fp32_trainable else compute)
    return model.train()


def enable_checkpointing(model: Any, **options: Any) -> None:
    if isinstance(model, factory.OwnModel):
        factory.checkpoint_blocks(blocks_of(model, block_classes(model)), **options)
        return
    # The older name is the one that every supported release has.
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False, **options})


def checkpointing_is_on(model: Any) -> bool:
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        return bool(getattr(model, "is_gradient_checkpointing", False))


def block_classes(model: nn.Module) -> tuple[str, ...]:
    """The names of the layers that the model repeats."""
    listed = {name for module in model.modules() for name in getattr(module, "_no_split_modules", None) or ()}
    stacks = nn.ModuleList if hasattr(model, "config") else nn.ModuleList | nn.Sequential
    layers = [layer for each in model.modules() if isinstance(each, stacks) for layer in each.children()]
    # The model's own list may be missing, or may name an embedding whose weight the output shares.
    candidates = listed & {type(layer).__name__ for layer in layers} or {
        type(layer).__name__
        for layer in layers
        if list(layer.children()) and not isinstance(layer, nn.ModuleList | nn.ModuleDict | nn.Sequential)
    }
    return tuple(sorted({type(block).__name__ for block in blocks_of(model, tuple(candidates))}))


def untied_embedding(model: Any) -> Any:
    """A language model's input embedding, unless the output shares its weight."""
    try:
        embedding = model.get_input_embeddings()
        uses = sum(each is embedding.weight for _, each in model.named_parameters(remove_duplicate=False))
    except (AttributeError, NotImplementedError):
        return None
    return embedding if uses == 1 else None


def blocks_of(model: nn.Module, classes: tuple[str, ...]) -> list[nn.Module]:
    """The outermost modules of these classes, in order."""
    if type(model).__name__ in classes:
        return [model]
    return [block for child in model.children() for block in blocks_of(child, classes)]


def make_optimizer(job: Job, model: nn.Module) -> torch.optim.Optimizer:
    """As Trainer makes it by default. The rate is small so that random data cannot throw a trial off."""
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
