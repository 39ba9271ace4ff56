"""Builds the model on the meta device, counts its parts and traces it."""

import traceback
from collections import Counter
from typing import Any

import torch
from torch.nn import ModuleList

from autotune.errors import BadInput
from autotune.facts import Architecture, ModelFacts, Moment, TensorGroup, Trace
from autotune.spec import Job
from autotune.spec.rules import MAX_PARAMETERS
from autotune_worker.models import blocks_of, build_model, enable_checkpointing
from autotune_worker.probe.architecture import brief, resolve
from autotune_worker.probe.kernels import TargetKernels
from autotune_worker.probe.trace import trace_step


def probe_model(job: Job) -> ModelFacts:
    architecture = resolve(job)
    # Fused attention keeps the same tensors under any of its names, and its package may be missing here.
    if (job.model.attention or "").startswith("flash"):
        job = job.changed("model", attention="sdpa")
    model = _build(job, architecture, fp32_trainable=False)
    parts = _count(model)
    if parts["parameters"] > MAX_PARAMETERS:
        raise BadInput("model", f"model has {parts['parameters']:.3g} parameters; the limit is {MAX_PARAMETERS:.0e}")
    traced = True
    try:
        plain, checkpointed = mixed = _traces(model, job, architecture, autocast=False)
        if job.precision != "fp32":
            mixed = _traces(_build(job, architecture, fp32_trainable=True), job, architecture, autocast=True)
    except Exception as error:
        if not isinstance(error, NotImplementedError) and "meta" not in str(error).lower():
            raise BadInput("model", f"model fails in its first step: {brief(error)}") from None
        traceback.print_exc()
        traced, plain = False, _untraced(job, model, parts, checkpointing=False)
        can = model.supports_gradient_checkpointing
        checkpointed = _untraced(job, model, parts, checkpointing=True) if can else None
        mixed = plain, checkpointed
    return ModelFacts(
        config=architecture.config,
        kind=architecture.kind,
        **parts,
        traced=traced,
        plain=plain,
        checkpointed=checkpointed,
        autocast_plain=mixed[0],
        autocast_checkpointed=mixed[1],
    )


def _build(job: Job, architecture: Architecture, *, fp32_trainable: bool) -> Any:
    try:
        with torch.device("meta"):
            return build_model(job, architecture, fp32_trainable=fp32_trainable)
    except Exception as error:
        message = brief(error)
        if job.model.lora and "target" in message.lower():
            plain = _build(job.changed("model", lora=None), architecture, fp32_trainable=False)
            linear = (name for name, each in plain.named_modules() if type(each).__name__ in ("Linear", "Conv1D"))
            names = ", ".join(sorted({name.rsplit(".", 1)[-1] for name in linear}))
            raise BadInput(
                "model.lora.targets",
                f"model.lora.targets is {list(job.model.lora.targets)}, which LoRA cannot adapt in this model; "
                f"use all-linear, or some of {names}",
            ) from None
        if job.model.attention and "attn_implementation" in message + str(error):
            problem = f"model.attention is {job.model.attention}, which this model lacks; use eager"
            raise BadInput("model.attention", problem) from None
        raise BadInput("model", f"model cannot be built: {message}") from None


def _count(model: Any) -> dict[str, Any]:
    listed = {name for module in model.modules() for name in getattr(module, "_no_split_modules", None) or ()}
    stacked = {type(layer).__name__ for each in model.modules() if isinstance(each, ModuleList) for layer in each}
    # The model's own list may be missing, or may name an embedding whose weight the output shares.
    candidates = listed & stacked or {name for name in stacked if not hasattr(torch.nn, name)}
    classes = tuple(sorted({type(block).__name__ for block in blocks_of(model, tuple(candidates))}))
    blocks = [sum(each.numel() for each in block.parameters()) for block in blocks_of(model, classes)]
    parameters = list(model.parameters())
    total = sum(each.numel() for each in parameters)
    embedding = model.get_input_embeddings().weight
    tied = sum(each is embedding for _, each in model.named_parameters(remove_duplicate=False)) > 1
    groups = Counter((each.numel(), each.requires_grad) for each in parameters if each.numel())
    return {
        "parameters": total,
        "trainable_parameters": sum(each.numel() for each in parameters if each.requires_grad),
        "block_classes": classes,
        "blocks": len(blocks),
        "block_parameters": max(blocks, default=0),
        "root_parameters": max(total - sum(blocks), 0),
        "embedding_parameters": 0 if tied else embedding.numel(),
        "modules": sum(1 for _ in model.modules()),
        "buffer_bytes": sum(buffer.nbytes for buffer in model.buffers()),
        "tensors": tuple(TensorGroup(elements=size, count=n, trainable=grad) for (size, grad), n in groups.items()),
    }


def _traces(model: Any, job: Job, architecture: Architecture, *, autocast: bool) -> tuple[Trace, Trace | None]:
    kernels = TargetKernels(job, autocast=autocast)
    plain = trace_step(model, job, architecture, kernels)
    if not model.supports_gradient_checkpointing:
        return plain, None
    enable_checkpointing(model, context_fn=kernels.checkpoint_contexts, preserve_rng_state=False)
    return plain, trace_step(model, job, architecture, kernels)


def _untraced(job: Job, model: Any, parts: dict[str, Any], *, checkpointing: bool) -> Trace:
    """A typical transformer's figures, for a model that needs real values to run. Trials correct them."""
    vocab, width = model.get_input_embeddings().weight.shape
    tokens, blocks = job.training.seq_len, parts["blocks"] or 1
    hidden_states = blocks + 20 if checkpointing else 20 * blocks
    moment = Moment(
        phase="backward",
        fixed_bytes=0,
        sample_bytes=hidden_states * tokens * width * job.compute_bytes,
        logit_bytes=12 * tokens * vocab,
        gradients=0.5,
    )
    flops = (8 if checkpointing else 6) * parts["parameters"] * tokens
    return Trace(moments=(moment,), operations=10 * parts["modules"], sample_flops=flops, sample_traffic_bytes=0)
