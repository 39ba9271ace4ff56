"""Finds the figures of a card. They give estimates and utilisation, and never decide a measured result."""

from autotune.cards.names import exact_card, find_card, names_card
from autotune.cards.table import CARDS, Card, number_types
from autotune.errors import BadInput
from autotune.facts import Machine
from autotune.spec import Job

__all__ = [
    "CARDS",
    "Card",
    "check_precision",
    "exact_card",
    "find_card",
    "job_card",
    "lacks_float4",
    "names_card",
    "rates",
]

_TYPICAL = CARDS["A100 80GB"]


def job_card(job: Job, name: str | None = None) -> Card | None:
    """Return the card that the job names, or the one with this name, with the figures of `hardware.card` over it."""
    card, described = find_card(name or job.hardware.gpu or ""), job.hardware.card
    if not described:
        return card
    figures = described.model_dump(exclude_none=True, exclude={"compute_capability"})
    if described.compute_capability:
        figures |= number_types(described.compute_capability)
    return (card or _TYPICAL)._replace(**figures)


def rates(machine: Machine, job: Job | None = None) -> Card:
    """Return the machine's figures, or typical ones for its kind. A job's own description of the card comes first."""
    if machine.device == "cpu":
        return Card(machine.memory_gib, 0.05, 0.08, 12, 1)
    return (job_card(job, machine.name) if job else find_card(machine.name)) or _TYPICAL


def check_precision(job: Job) -> None:
    """Refuse bf16 on a card that lacks it."""
    if job.hardware.device == "cuda" and job.precision == "bf16" and (card := job_card(job)) and not card.bf16:
        given = "bf16" if job.training.precision else "bf16 by default"
        name = job.hardware.gpu or "the card in hardware.card"
        raise BadInput("training.precision", f"training.precision is {given}, which {name} lacks; use fp16 or fp32")


def lacks_float4(job: Job, name: str | None = None) -> bool:
    """Return whether the job rounds to NVFP4 on a device that is known not to multiply in it."""
    if not (job.model.qat and job.model.qat.scheme == "nvfp4"):
        return False
    card = job_card(job, name)
    return job.hardware.device == "cpu" or bool(card and not card.float4)
