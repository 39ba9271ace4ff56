"""Datasheet figures of common cards. They order candidates and give utilisation; they never decide a result."""

from functools import lru_cache
from typing import NamedTuple

from autotune.facts import Machine
from autotune.protocol import names_card


class Card(NamedTuple):
    memory_gib: float
    """As CUDA reports it."""
    half_tflops: float
    """Dense 16-bit matrix rate with fp32 accumulation."""
    fp32_tflops: float
    memory_gb_per_s: float
    link_gb_per_s: float


# The first match wins, so variants come before the plain name.
CARDS = {
    "B200": Card(178.3, 2250, 75, 8000, 500),
    "H200": Card(139.8, 989, 67, 4800, 250),
    "H100 PCIe": Card(79.2, 756, 51, 2000, 20),
    "H100 NVL": Card(93.1, 835, 60, 3900, 20),
    "H100": Card(79.2, 989, 67, 3350, 250),
    "A100 40GB": Card(39.4, 312, 19.5, 1555, 150),
    "A100": Card(79.1, 312, 19.5, 2039, 150),
    "L40S": Card(44.4, 362, 91.6, 864, 12),
    "A40": Card(44.3, 150, 37.4, 696, 12),
    "A6000": Card(47.4, 155, 38.7, 768, 12),
    "4090": Card(23.5, 165, 82.6, 1008, 8),
    "3090": Card(23.6, 71, 35.6, 936, 8),
    "L4": Card(22.0, 121, 30.3, 300, 8),
    "V100 16GB": Card(15.8, 125, 15.7, 900, 80),
    "V100": Card(31.7, 125, 15.7, 900, 80),
    "T4": Card(14.6, 65, 8.1, 320, 6),
}


@lru_cache(64)
def find_card(name: str) -> Card | None:
    return next((card for words, card in CARDS.items() if names_card(words, name)), None)


def rates(machine: Machine) -> Card:
    """The machine's figures, or typical ones for its kind."""
    if machine.device == "cpu":
        return Card(machine.memory_gib, 0.05, 0.08, 12, 1)
    return find_card(machine.name) or CARDS["A100"]
