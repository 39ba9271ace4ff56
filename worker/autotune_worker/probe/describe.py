"""Builds the model on the meta device, counts its parts and traces it."""

import math
import traceback
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from autotune.errors import BadInput
from autotune.facts import Architecture, ModelFacts, Moment, TensorGroup, Trace
from autotune.jobs.rules import MAX_PARAMETERS
from autotune.spec import Job
from autotune.spec.command import placeholders
from autotune_worker.probe.architecture import brief, resolve
from autotune_worker.probe.kernels import TargetKernels
from autotune_worker.probe.trace import trace_step
from autotune_worker.probe.user_model import own_model
from autotune_worker.training.data import vocabulary
from autotune_worker.training.models import (
    block_classes,
    blocks_of,
    build_model,
    checkpointing_is_on,
    enable_checkpointing,
    untied_embedding,
)

Traces = tuple[Trace, Trace | None]
"""Without checkpointing, and with it."""


def probe_model(job: Job) -> ModelFacts:
    # Fused attention keeps the same tensors under any of its names, and its package may be missing here.
    if (job.model.attention or "").startswith("flash"):
        job = job.changed("model", attention="sdpa")
    if job.model.own_code:
        architecture, build = own_model(job)
    else:
        architecture = resolve(job)
        build = partial(_build, job, architecture)
    model = build(False)
    parts = _count(model)
    if parts["parameters"] > MAX_PARAMETERS:
        raise BadInput("model", f"model has {parts['parameters']:.3g} parameters; the limit is {MAX_PARAMETERS:.0e}")
    can_checkpoint = _can_checkpoint(model, job, architecture, parts["blocks"])
    traces = partial(_traces, job=job, architecture=architecture, can_checkpoint=can_checkpoint)
    traced, widened = True, None
    try:
        plain, checkpointed = mixed = traces(model, autocast=False)
        if job.precision != "fp32":
            mixed = traces(build(True), autocast=True)
            widened = _with_fp32_buffers(model, job, build, traces)
    except Exception as error:
        # A script's model is traced on made-up tokens, which it need not accept.
        if not (job.model.command or isinstance(error, NotImplementedError) or "meta" in str(error).lower()):
            raise BadInput("model", f"model fails in its first step: {brief(error)}") from None
        traceback.print_exc()
        guess = partial(_untraced, job, architecture, parts)
        traced, plain = False, guess(checkpointing=False)
        checkpointed = guess(checkpointing=True) if can_checkpoint else None
        mixed = plain, checkpointed
    return ModelFacts(
        **architecture.model_dump(include={"config", "kind", "script"}),
        **parts,
        traced=traced,
        plain=plain,
        checkpointed=checkpointed,
        autocast_plain=mixed[0],
        autocast_checkpointed=mixed[1],
        fp32_buffers_plain=widened[0] if widened else None,
        fp32_buffers_checkpointed=widened[1] if widened else None,
    )


def _with_fp32_buffers(
    model: Any, job: Job, build: Callable[[bool], Any], traces: Callable[..., Traces]
) -> Traces | None:
    """Only the outermost module's buffers count, since FSDP2 casts each block's inputs back to the compute type."""
    names = [name for name, buffer in model.named_buffers(recurse=False) if buffer.is_floating_point()]
    if job.model.lora or job.model.own_code or not names:
        return None
    # The first has had checkpointing turned on.
    fresh = build(False)
    for name in names:
        setattr(fresh, name, fresh.get_buffer(name).float())
    return traces(fresh, autocast=False)


def _can_checkpoint(model: Any, job: Job, architecture: Architecture, blocks: int) -> bool:
    """Whether checkpointing is Autotune's to switch."""
    if job.model.factory:
        return blocks > 0
    if job.model.command and "activation_checkpointing" in placeholders(job):
        return True
    if architecture.script and (not architecture.script.trainer or checkpointing_is_on(model)):
        return False
    return bool(getattr(model, "supports_gradient_checkpointing", False))


def _build(job: Job, architecture: Architecture, fp32_trainable: bool) -> Any:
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
    classes = block_classes(model)
    blocks = [sum(each.numel() for each in block.parameters()) for block in blocks_of(model, classes)]
    parameters = list(model.parameters())
    total = sum(each.numel() for each in parameters)
    embedding = untied_embedding(model)
    groups = Counter((each.numel(), each.requires_grad) for each in parameters if each.numel())
    return {
        "parameters": total,
        "trainable_parameters": sum(each.numel() for each in parameters if each.requires_grad),
        "block_classes": classes,
        "blocks": len(blocks),
        "block_parameters": max(blocks, default=0),
        "root_parameters": max(total - sum(blocks), 0),
        "embedding_parameters": embedding.weight.numel() if embedding else 0,
        "modules": sum(1 for _ in model.modules()),
        "buffer_bytes": sum(buffer.nbytes for buffer in model.buffers()),
        "tensors": tuple(TensorGroup(elements=size, count=n, trainable=grad) for (size, grad), n in groups.items()),
    }


def _traces(model: Any, job: Job, architecture: Architecture, *, can_checkpoint: bool, autocast: bool) -> Traces:
    if architecture.script and architecture.kind == "own":
        raise NotImplementedError("the script's model is no language model, so no batch can be made up for it")
    kernels = TargetKernels(job, autocast=autocast)
    checkpoint = partial(enable_checkpointing, model, context_fn=kernels.checkpoint_contexts, preserve_rng_state=False)
    if checkpointing_is_on(model):
        # The script has turned it on for good, and the trace needs its own contexts.
        checkpoint()
    plain = trace_step(model, job, architecture, kernels)
    if not can_checkpoint:
        return plain, None
    checkpoint()
    return plain, trace_step(model, job, architecture, kernels)


def _untraced(job: Job, architecture: Architecture, parts: dict[str, Any], *, checkpointing: bool) -> Trace:
    """A typical transformer's figures, for a model that needs real values to run. Trials correct them."""
    # Such a block has twelve squares of its width.
    vocab, width = vocabulary(architecture), math.isqrt((parts["block_parameters"] or parts["parameters"]) // 12)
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
