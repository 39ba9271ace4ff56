"""Learns how far measured throughput lies from the rough model: Bayesian linear regression on the log ratio.

Each feature is scaled by how large its effect could plausibly be, so every weight has a standard normal prior.
"""

import math
from collections.abc import Hashable, Sequence

import numpy as np
from numpy.typing import NDArray

from autotune.knobs import COMMON_KNOBS, KNOBS, Config

Features = dict[Hashable, float]
Array = NDArray[np.float64]

# How far off the model may be about each kind of work: for every config alike, and for one engine and stage.
_DOUBT = {
    "device": (0.2, 0.025),
    "host": (0.4, 0.2),
    "network": (0.7, 0.3),
    "optimizer": (0.4, 0.3),
    "offload": (0.6, 0.3),
}


def features(config: Config, shares: dict[str, float]) -> Features:
    family = config.family
    found: Features = {"all": 0.3, config.engine: 0.02, "checkpointing": 0.05 * config.activation_checkpointing}
    for work, share in shares.items():
        found[work], found[work, family] = (doubt * share for doubt in _DOUBT[work])
    found["hooks", family, config.leaf_blocks] = 0.15 * shares["host"]
    # Nearby micro-batches share a feature, so that the effect is smooth.
    doublings = math.log2(config.micro_batch)
    for centre in range(math.floor(doublings) - 1, math.ceil(doublings) + 2):
        found["micro_batch", centre] = 0.015 * math.exp(-((doublings - centre) ** 2))
    # The small knobs matter as far as something other than the device is the limit.
    leverage = 0.004 + 0.03 * shares["host"] + 0.15 * shares.get("network", 0)
    offload = shares.get("offload", 0)
    for knob, value in config.knobs.items():
        if knob not in COMMON_KNOBS:
            # Offload's trials are dear, so only knobs that touch its copies or its update are in doubt on its account.
            found[family, knob, value] = leverage + offload * KNOBS[knob].offload_effect
        if effect := KNOBS[knob].effect:
            found[knob, value] = effect
        if KNOBS[knob].leaner is None:
            # What a knob of the host does under one engine speaks for the others.
            found[knob, value] = 0.1 * offload
    return found


class Surrogate:
    def __init__(self, seen: Sequence[Features], log_ratios: Sequence[float], noise: Sequence[float]) -> None:
        self._columns = {key: index for index, key in enumerate(dict.fromkeys(key for row in seen for key in row))}
        weighted = self._matrix(seen) / np.array(noise)[:, None]
        self._covariance = np.linalg.inv(weighted.T @ weighted + np.eye(len(self._columns)))
        self._weights = self._covariance @ weighted.T @ (np.array(log_ratios) / np.array(noise))

    def _matrix(self, rows: Sequence[Features]) -> Array:
        matrix = np.zeros((len(rows), len(self._columns)))
        for index, row in enumerate(rows):
            for key, value in row.items():
                if (column := self._columns.get(key)) is not None:
                    matrix[index, column] = value
        return matrix

    def predict(self, rows: Sequence[Features]) -> tuple[Array, Array]:
        """Return the log ratio's mean and standard deviation for each row."""
        matrix = self._matrix(rows)
        # Features that no trial has shown keep their whole prior variance.
        unseen = np.array([sum(value * value for value in row.values()) for row in rows]) - (matrix**2).sum(axis=1)
        variance = ((matrix @ self._covariance) * matrix).sum(axis=1) + unseen
        return matrix @ self._weights, np.sqrt(np.maximum(variance, 1e-10))


def expected_gain(mean: float, deviation: float, best: float) -> float:
    """Return the expected amount by which a normal variable exceeds `best`."""
    z = (mean - best) / deviation
    return deviation * (z * (1 + math.erf(z / math.sqrt(2))) / 2 + math.exp(-z * z / 2) / math.sqrt(2 * math.pi))
