"""Defines the shape in which an engine states its memory: named terms, in bytes, for each phase of a step."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

from autotune.facts import ModelFacts, Moment
from autotune.spec.job import Job

Terms = dict[str, float]

# Reserved over allocated memory, once a cap has made the allocator give back what it can.
FRAGMENTATION = 1.06


@dataclass(frozen=True)
class Footprint:
    state: Terms
    """These bytes are held throughout."""
    during: Callable[[Moment], Terms]
    """These bytes are added at a moment of forward or backward, in the fullest micro-step."""
    updating: tuple[Terms, ...]
    """These bytes are added at each stage of reducing and updating, when activations are gone."""
    host: Terms = field(default_factory=dict)
    communicators: int = 1
    """NCCL holds memory for each, outside the allocator."""
    fragmentation: float = FRAGMENTATION
    host_waste: float = 0
    """This is host memory that pinning takes beyond `host`."""
    drive: float = 0
    """These bytes lie on NVMe."""


def pinning_waste(size: float) -> float:
    """Return the bytes that are lost as torch rounds a pinned buffer up to a power of two."""
    return 2.0 ** math.ceil(math.log2(size)) - size if size >= 1 else 0


def pinning_waste_by_tensor(model: ModelFacts, element_bytes: float) -> float:
    return sum(group.count * pinning_waste(group.elements * element_bytes) for group in model.tensors)


def optimizer_bytes(job: Job) -> float:
    """Return the state of each trainable element, beside its master weight. Trainer's SGD has no momentum."""
    return job.optimizer.moments * job.master_bytes + job.optimizer.packed_bytes


def whole_optimizer_bytes(job: Job, model: ModelFacts) -> float:
    """Return all the state of an optimizer that sees each parameter by itself, and can treat some apart."""
    optimizer, each = job.optimizer, optimizer_bytes(job)
    if optimizer.library == "bitsandbytes":
        # Trainer keeps embeddings at 32 bits, and bitsandbytes small tensors.
        small = sum(
            group.elements * group.count for group in model.tensors if group.trainable and group.elements < 4096
        )
        return each * model.trainable_parameters + (8 - each) * (model.trainable_embedding_parameters + small)
    if job.training.optimizer == "muon":
        # What lies outside the blocks has AdamW's second moment too.
        return each * (model.trainable_parameters + model.root_parameters * (not job.model.adapters))
    # A projected weight has the state that the probe counted, in place of its moments.
    return each * (model.trainable_parameters - model.projected_parameters) + job.master_bytes * model.projected_state
