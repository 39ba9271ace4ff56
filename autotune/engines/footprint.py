"""The shape in which an engine states its memory: named terms, in bytes, for each phase of a step."""

from collections.abc import Callable
from dataclasses import dataclass, field

from autotune.facts import Moment
from autotune.spec.job import Job

Terms = dict[str, float]

# Reserved over allocated memory, once a cap has made the allocator give back what it can.
FRAGMENTATION = 1.06


@dataclass(frozen=True)
class Footprint:
    state: Terms
    """Held throughout."""
    during: Callable[[Moment], Terms]
    """Added at a moment of forward or backward, in the fullest micro-step."""
    updating: tuple[Terms, ...]
    """Added at each stage of reducing and updating, when activations are gone."""
    host: Terms = field(default_factory=dict)
    communicators: int = 1
    """NCCL holds memory for each, outside the allocator."""
    fragmentation: float = FRAGMENTATION


def optimizer_bytes(job: Job) -> int:
    """State per trainable element, beside its fp32 master weight. Trainer's SGD has no momentum."""
    return 8 if job.training.optimizer in ("adam", "adamw") else 0
