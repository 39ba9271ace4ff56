"""Weighs what compiling would add to a trial, so that a dear trial has to promise more."""

from collections.abc import Hashable, Sequence

from autotune.engines.registry import ENGINES
from autotune.knobs import NEWER_KNOBS, Config
from autotune.trial import Trial

_BLOCKS_S, _MODEL_S_PER_BLOCK = 15, 3
# With the kernels in inductor's cache, only tracing is left.
_WARM_SHARE = 0.3
_PLAIN_TRIAL_S, _PATIENCE_S = 5, 60


def _graph(config: Config) -> Hashable:
    """Return a key that is equal for configs whose compiled code is the same."""
    switches = (config.knobs.get(knob) for knob in ("compile", "fused_layers", "activation_checkpointing"))
    whole = (config.family, *map(config.knobs.get, NEWER_KNOBS)) if config.compile == "model" else ()
    return config.micro_batch, ENGINES[config.engine].uses_autocast(config), *switches, *whole


class CompilePrices:
    def __init__(self, trials: Sequence[Trial], blocks: int) -> None:
        self._cached = {_graph(trial.config) for trial in trials if trial.config.compile}
        self._cold_s: dict[str, float] = {"blocks": _BLOCKS_S, "model": _MODEL_S_PER_BLOCK * blocks}
        for kind in self._cold_s:
            if measured := [trial.compile_s for trial in trials if trial.config.compile == kind and trial.compile_s]:
                self._cold_s[kind] = max(measured)

    def factor(self, config: Config) -> float:
        """Return how many plain trials this one is worth."""
        if not config.compile:
            return 1
        seconds = self._cold_s[config.compile] * (_WARM_SHARE if _graph(config) in self._cached else 1)
        return (1 + seconds / _PLAIN_TRIAL_S) * (1 + seconds / _PATIENCE_S)
