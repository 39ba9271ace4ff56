"""Which knobs mattered, from pairs of configs that differ in that knob alone."""

import itertools
from collections.abc import Iterator, Sequence

from autotune.knobs import COMMON_KNOBS, Config, show
from autotune.trial import Trial

_NOISE = 0.02
_MOST_CONFIGS = 40


def knob_effects(best: Config, trials: Sequence[Trial]) -> Iterator[str]:
    """For the winner's engine and stage. The shape's own knobs are explained elsewhere."""
    # A config's first run, so that both of a pair were timed alike.
    runs = {t.config: t for t in reversed(trials) if t.tokens_per_s and t.config.family == best.family}
    fastest = sorted(runs.values(), key=lambda trial: -trial.speed)[:_MOST_CONFIGS]
    knobs = [(trial, trial.config.knobs) for trial in fastest]
    effects: dict[str, tuple[float, str]] = {}
    for (faster, ours), (slower, theirs) in itertools.combinations(knobs, 2):
        changed = {knob for knob, _ in ours.items() ^ theirs.items()}
        if len(changed) == 1 and faster.emulated == slower.emulated and ours.keys() == theirs.keys():
            knob, gain = changed.pop(), faster.speed / slower.speed - 1
            # A gain within the pair's own spread shows nothing.
            gain *= gain > max(_NOISE, 2 * (faster.spread or 0), 2 * (slower.spread or 0))
            words = f"{knob} {show(ours[knob])} beat {show(theirs[knob])} by {gain:.0%}"
            effects[knob] = max(effects.get(knob, (0, "")), (gain, words))
    ranked = sorted((item for item in effects.items() if item[0] not in COMMON_KNOBS), key=lambda item: -item[1][0])
    if mattered := [words for _, (gain, words) in ranked if gain]:
        yield f"Changed alone, {'; '.join(mattered)}."
    if idle := [knob for knob, (gain, _) in ranked if not gain]:
        yield f"No more than noise came of changing {', '.join(idle)}."
