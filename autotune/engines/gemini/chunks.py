"""Works out how Gemini cuts a model into chunks."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from autotune.facts import ModelFacts

MEBI = 2**20
# Gemini's own default.
_LEAST_CHUNK = 32 * MEBI


@dataclass(frozen=True)
class Chunks:
    elements: int
    count: int
    overcount: float
    """Gemini takes its fractions of a total that counts each chunk once for every tensor in it."""

    @classmethod
    def of(cls, model: "ModelFacts") -> "Chunks":
        """Whole blocks pack with no gap. Gemini offloads chunks in no set order, so all get one size."""
        total, tensors = model.trainable_parameters, [group for group in model.tensors if group.trainable]
        least = max(min(_LEAST_CHUNK, total / 4), *(group.elements for group in tensors))
        block = model.block_parameters * total / model.parameters or least
        # Gemini neither shards nor offloads a model that is smaller than one chunk.
        elements = min(math.ceil(math.ceil(least / block) * block / 1024) * 1024, total)
        # An output layer starts a chunk of its own if the last blocks leave too little room.
        count = math.ceil((total + model.embedding_parameters * (total == model.parameters) / 2) / elements)
        return cls(elements, count, max(sum(group.count for group in tensors) / count, 1))

    def share(self, fraction: float) -> float:
        """Return the share of the chunks that one of Gemini's fractions really takes."""
        return min(math.ceil(fraction * self.overcount * self.count) / self.count, 1)

    def fraction(self, chunks: int) -> float:
        """Return the fraction that takes this many."""
        return float(f"{(chunks - 0.5) / self.count / self.overcount:.3g}")
