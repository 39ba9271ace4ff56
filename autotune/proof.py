"""Fingerprints of a launch trial's first steps, and how two of them are compared."""

import math
from typing import Annotated, Any, Literal, NamedTuple, get_args

from pydantic import Field

from autotune.values import Frozen, Label

Check = Literal["optimizer", "weight precision", "learning rate", "samples", "loss", "gradient norm"]
CHECKS: tuple[Check, ...] = get_args(Check)

# Relative tolerances, by whether the arithmetic is narrower than fp32.
_LOSS_TOLERANCE = {False: 1e-4, True: 0.005}
_NORM_TOLERANCE = {False: 1e-3, True: 0.02}
# A trial's schedule spans a million steps, so a decay shows only in the sixth digit.
_RATE_TOLERANCE = 1e-12
_WEIGHT_SUM_TOLERANCE = 0.01


class Fingerprint(Frozen):
    """The first step of a launch trial, from a fixed seed with dropout off. Null where a value cannot be read."""

    optimizer: Annotated[str, Field(max_length=500)] | None = None
    """Its algorithm and hyperparameters."""
    weight_bits: int | None = None
    """Width of the weights that the optimizer updates."""
    learning_rates: Annotated[tuple[float, ...], Field(max_length=10)] = ()
    """One for each of the first steps."""
    samples: float | None = None
    """Checksum of the step's tokens on all ranks, whatever their order and padding."""
    weight_sum: float | None = None
    """Checksum of the trainable weights before the step."""
    loss: float | None = None
    grad_norm: float | None = None
    """Before clipping."""
    narrow: bool = False
    """Whether the step computes in 16 bits or TF32."""


class Difference(NamedTuple):
    check: Check
    relative: float
    reason: str | None
    """Null if it is within the tolerance."""


class Held(Frozen):
    """A knob that keeps the user's value, because another value changes the training."""

    knob: Label
    value: Any
    check: Check
    reason: str
    trial: int | None = None
    """The trial that showed it. Null if it is held by rule, since nothing could be compared."""
    gain_forgone: float | None = None
    """Speed of the fastest trial that this rules out, over the recommendation's. Null if it is no faster."""


class Proof(Frozen):
    verdict: Literal["same", "differs", "not_checked"]
    """`differs` needs a knob that the job lists in `search.space`."""
    reason: str | None = None
    compared: dict[Check, float] = Field(default_factory=dict)
    """The recommendation's relative difference from the baseline in each check."""
    not_compared: tuple[Check, ...] = ()
    held: tuple[Held, ...] = ()


def _exact(check: Check, same: bool, reason: str) -> Difference:
    return Difference(check, float(not same), None if same else reason)


def _within(check: Check, tolerance: float, own: float, other: float) -> Difference:
    relative = abs(other - own) / (max(abs(own), abs(other)) or 1)
    return Difference(check, relative, f"the {check} is {other:.7g}, not {own:.7g}" if relative > tolerance else None)


def compare(own: Fingerprint, other: Fingerprint) -> list[Difference]:
    """Return every check that both fingerprints allow, causes before their effects. `own` is the baseline's."""
    found = []
    if own.optimizer and other.optimizer:
        reason = f"the optimizer is {other.optimizer}, not {own.optimizer}"
        found.append(_exact("optimizer", own.optimizer == other.optimizer, reason))
    if own.weight_bits and other.weight_bits:
        reason = f"the weights are updated in {other.weight_bits} bits, not {own.weight_bits}"
        found.append(_exact("weight precision", other.weight_bits >= own.weight_bits, reason))
    if pairs := list(zip(own.learning_rates, other.learning_rates, strict=False)):
        rates = [_within("learning rate", _RATE_TOLERANCE, *pair) for pair in pairs]
        found.append(max(rates, key=lambda rate: rate.relative))
    if own.samples is not None and other.samples is not None:
        found.append(_exact("samples", own.samples == other.samples, "the first step takes other samples"))
    # Sharded builds draw other random weights, whose loss says nothing.
    if own.weight_sum is None or other.weight_sum is None:
        return found
    if not math.isclose(own.weight_sum, other.weight_sum, rel_tol=1e-6, abs_tol=_WEIGHT_SUM_TOLERANCE):
        return found
    narrow = own.narrow or other.narrow
    if own.loss is not None and other.loss is not None:
        found.append(_within("loss", _LOSS_TOLERANCE[narrow], own.loss, other.loss))
    if own.grad_norm and other.grad_norm:
        found.append(_within("gradient norm", _NORM_TOLERANCE[narrow], own.grad_norm, other.grad_norm))
    return found
