"""A trial: what it is asked to do, and what came of it."""

import statistics
from collections.abc import Sequence
from typing import Annotated, Literal

from pydantic import Field, model_validator

from autotune.knobs import Config
from autotune.values import Count, Frozen, Label, Number, Positive, Whole

TrialState = Literal[
    "queued",
    "running",
    "ok",
    "out_of_memory",
    "host_out_of_memory",
    "timeout",
    "crashed",
    "diverged",
    "pruned",
    "cancelled",
]
Fidelity = Literal["measured", "emulated", "estimated"]
Purpose = Literal["search", "final"]

PENDING: tuple[TrialState, ...] = ("queued", "running")
MEMORY_FAILURES: tuple[TrialState, ...] = ("out_of_memory", "host_out_of_memory")
BROKEN: tuple[TrialState, ...] = ("timeout", "crashed", "diverged")
# When one rank fails its peers crash or hang, so the most specific state is the cause.
_CAUSES_FIRST = ("host_out_of_memory", "out_of_memory", "diverged", "crashed", "timeout", "cancelled", "pruned", "ok")


class Plan(Frozen):
    """The planner's order for one trial."""

    config: Config
    purpose: Purpose = "search"
    origin: str = ""
    """Why this config was chosen."""
    limit_gib: Positive
    timeout_s: Positive
    ends_budget: bool = False
    """The timeout is the job's remaining time, so reaching it says nothing of the config."""
    whole_steps: bool = False
    """Never shorten the accumulation."""
    min_steps: Count = 2
    min_seconds: Number = 0.6
    cutoff_tokens_per_s: Number | None = None
    """Stop early when slower than this."""
    estimated_allocated_gib: Number | None = None


class Split(Frozen):
    """Seconds of one optimizer step."""

    forward_s: Number
    backward_s: Number
    optimizer_s: Number


class Outcome(Frozen):
    state: TrialState
    reason: Annotated[str, Field(max_length=2000)] | None = None
    fidelity: Fidelity = "measured"
    tokens_per_s: Annotated[float, Field(gt=0, le=1e15)] | None = None
    """All ranks together, from the median step."""
    step_s: Annotated[tuple[Positive, ...], Field(max_length=1000)] = ()
    """Each timed step, on its slowest rank."""
    spread: Number | None = None
    """The timed steps' standard deviation over their median."""
    split: Split | None = None
    allocated_gib: Number | None = None
    peak_memory_gib: Number | None = None
    outside_gib: Number | None = None
    """The part of the peak that lies outside the allocator."""
    host_memory_gib: Number | None = None
    """All ranks of the fullest node."""
    allocator_retries: Whole = 0
    skipped_steps: Whole = 0
    """Steps that fp16 overflow skipped. They are never timed."""
    loss: float | None = None
    grad_norm: float | None = None
    """Of the first whole step."""
    seconds: Number | None = None
    """The whole trial, compiling aside."""
    training_s: Number | None = None
    """The part of `seconds` spent in training steps, warm-up included."""
    driver: Label | None = None
    """The GPU driver of the worker that ran it."""
    log_tail: Annotated[str, Field(max_length=4000)] | None = None

    @model_validator(mode="after")
    def _success_is_measured(self) -> "Outcome":
        if self.state == "ok" and None in (self.tokens_per_s, self.allocated_gib, self.peak_memory_gib):
            raise ValueError("an ok trial needs tokens_per_s, allocated_gib and peak_memory_gib")
        return self


class Trial(Outcome):
    number: int
    config: Config
    purpose: Purpose = "search"
    origin: str = ""
    estimated_allocated_gib: float | None = None
    worker: str | None = None
    finished_at: float | None = None
    """Unix time."""

    @classmethod
    def of(cls, number: int, plan: Plan, outcome: Outcome, finished_at: float | None = None) -> "Trial":
        asked = {name: getattr(plan, name) for name in ("config", "purpose", "origin", "estimated_allocated_gib")}
        return cls(number=number, finished_at=finished_at, **asked, **dict(outcome))

    @property
    def speed(self) -> float:
        return self.tokens_per_s or 0.0


def spread_of(values: Sequence[float]) -> float | None:
    return statistics.stdev(values) / statistics.median(values) if len(values) > 1 else None


def merge(outcomes: Sequence[Outcome]) -> Outcome:
    """One outcome for several ranks or nodes: the root cause, with the worst memory."""
    lead = min(outcomes, key=lambda outcome: _CAUSES_FIRST.index(outcome.state))
    worst = {
        name: max((value for outcome in outcomes if (value := getattr(outcome, name)) is not None), default=None)
        for name in ("allocated_gib", "peak_memory_gib", "outside_gib", "host_memory_gib", "allocator_retries")
    }
    return lead.model_copy(update=worst)
