"""Datasheet figures of common cards. They give estimates and utilisation, and never decide a measured result."""

import re
from functools import lru_cache
from typing import NamedTuple

from autotune.errors import BadInput
from autotune.facts import Machine


class Card(NamedTuple):
    memory_gib: float
    """This is the memory as CUDA reports it."""
    half_tflops: float
    """This is dense 16-bit matrix rate with fp32 accumulation."""
    fp32_tflops: float
    memory_gb_per_s: float
    link_gb_per_s: float


# The first match wins, so variants come before the plain name. A name without a size means the card's largest.
CARDS = {
    "B200 180GB": Card(178.3, 2250, 75, 8000, 500),
    "H200 141GB": Card(139.8, 989, 67, 4800, 250),
    "H100 PCIe 80GB": Card(79.2, 756, 51, 2000, 20),
    "H100 NVL 94GB": Card(93.1, 835, 60, 3900, 20),
    "H100 80GB": Card(79.2, 989, 67, 3350, 250),
    "A100 80GB": Card(79.1, 312, 19.5, 2039, 150),
    "A100 40GB": Card(39.4, 312, 19.5, 1555, 150),
    "L40S 48GB": Card(44.4, 362, 91.6, 864, 12),
    "A40 48GB": Card(44.3, 150, 37.4, 696, 12),
    "A6000 48GB": Card(47.4, 155, 38.7, 768, 12),
    "4090 24GB": Card(23.5, 165, 82.6, 1008, 8),
    "3090 24GB": Card(23.6, 71, 35.6, 936, 8),
    "L4 24GB": Card(22.0, 121, 30.3, 300, 8),
    "V100 32GB": Card(31.7, 125, 15.7, 900, 80),
    "V100 16GB": Card(15.8, 125, 15.7, 900, 80),
    "T4 16GB": Card(14.6, 65, 8.1, 320, 6),
}
# These words say nothing of how much memory a card has.
_PLAIN_WORD = re.compile(r"nvidia|tesla|geforce|rtx|tensor|core|gpu|pcie|sxm[2-6]?|hbm[23]e?")
_SIZE = re.compile(r"(?<![\w.])([0-9]+) *g(?:i?b)?(?![\w.])")


def _words(name: str) -> set[str]:
    """Split a name into words, with each size spelt as `40gb`. A MIG slice such as `1g.10gb` stays one word."""
    return set(_SIZE.sub(r"\1gb", re.sub(r"[\s_,()-]+", " ", name.lower())).split())


def names_card(words: str, card: str) -> bool:
    """Return whether the card's name holds all these words. Only whole words count: A40 is not A4000."""
    return _words(words) <= _words(card)


def _alike(name: str) -> list[str]:
    """Return the table's entries for this kind of card, whatever their size."""
    return [entry for entry in CARDS if names_card(entry.rpartition(" ")[0], name)]


@lru_cache(64)
def find_card(name: str) -> Card | None:
    """Return the nearest card, which is good enough for rates. Memory must come from `exact_card`."""
    alike = _alike(name)
    return CARDS[next((entry for entry in alike if names_card(entry, name)), alike[0])] if alike else None


def exact_card(name: str) -> Card:
    """Return the card only if every word of its name is understood, so that its memory can be trusted."""
    words = {word for word in _words(name) if not _PLAIN_WORD.fullmatch(word)}
    if not (alike := _alike(name)):
        problem, alike = "whose memory is not known", list(CARDS)
    elif entry := next((entry for entry in alike if words <= _words(entry)), None):
        return CARDS[entry]
    else:
        unknown = min((sorted(words - _words(entry)) for entry in alike), key=len)
        problem = f"whose memory is not known, since {' and '.join(unknown)} may change it"
    fix = f"add hardware.memory_gib, or use one of {', '.join(alike)}"
    raise BadInput("hardware.gpu", f"hardware.gpu is {name}, {problem}; {fix}")


def rates(machine: Machine) -> Card:
    """Return the machine's figures, or typical ones for its kind."""
    if machine.device == "cpu":
        return Card(machine.memory_gib, 0.05, 0.08, 12, 1)
    return find_card(machine.name) or CARDS["A100 80GB"]
