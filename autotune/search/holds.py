"""Compares each launch trial with the baseline, and holds the knobs that change the training at the user's values."""

from collections.abc import Sequence
from typing import Any

from autotune.knobs import NO_KERNELS, Config
from autotune.parallel import Layout
from autotune.proof import CHECKS, Check, Difference, Held, Proof, compare
from autotune.search.candidates import Candidates
from autotune.trial import Trial

_ENGINE_KNOBS = ("engine", "stage", "offload_optimizer")
# The likeliest causes first.
_DATA_KNOBS = ("micro_batch", *Layout._fields, *NO_KERNELS, *_ENGINE_KNOBS, "activation_checkpointing")
_DATA_CHECKS: tuple[Check, ...] = ("samples", "loss", "gradient norm")
_PREFIX = "it changes the training: "


def _value(config: Config, knob: str) -> Any:
    return config.settings.get(knob)


def _held_by_rule(candidates: Candidates) -> list[Held]:
    """With no step of the user's to compare with, hold what is known to change the training."""
    search = candidates.job.search
    if not candidates.has_deepspeed_schedule or search.space.engine or "deepspeed" not in search.engines:
        return []
    reason = "another engine would drop the scheduler of your DeepSpeed file"
    return [Held(knob="engine", value="deepspeed", check="learning rate", reason=reason)]


class Holds:
    def __init__(self, candidates: Candidates, trials: Sequence[Trial]) -> None:
        self.job = candidates.job
        marked = [trial for trial in trials if trial.fingerprint]
        self.baseline = next((trial for trial in marked if trial.purpose == "baseline"), None)
        self.held = [] if self.baseline else _held_by_rule(candidates)
        self._rejected: dict[Config, str] = {}
        compared = [(trial, self._compare(trial)) for trial in marked if trial.purpose != "baseline"]
        self._passed = [
            (trial.config, {each.check for each in differences})
            for trial, differences in compared
            if not any(each.reason for each in differences)
        ]
        failed = [(trial, first) for trial, differences in compared if (first := _first_failure(differences))]
        # A trial with fewer suspects says more, and may explain one with more.
        for trial, difference in sorted(failed, key=lambda pair: len(self._suspects(pair[0].config, pair[1].check))):
            self._blame(trial, difference)

    def _compare(self, trial: Trial) -> list[Difference]:
        own = self.baseline and self.baseline.fingerprint
        return compare(own, trial.fingerprint) if own and trial.fingerprint else []

    def _suspects(self, config: Config, check: Check) -> list[str]:
        """Return the knobs that this config changes, to values that have never passed this check."""
        assert self.baseline
        cleared = [self.baseline.config, *(other for other, checks in self._passed if check in checks)]
        knobs = _DATA_KNOBS if check in _DATA_CHECKS else _ENGINE_KNOBS
        return [knob for knob in knobs if all(_value(config, knob) != _value(other, knob) for other in cleared)]

    def _blame(self, trial: Trial, difference: Difference) -> None:
        assert self.baseline and difference.reason
        if self.objection(trial.config):
            return
        knob = next(iter(self._suspects(trial.config, difference.check)), None)
        if knob is None:
            self._rejected[trial.config] = difference.reason
        elif not getattr(self.job.search.space, knob, None):
            value = _value(self.baseline.config, knob)
            self.held.append(
                Held(knob=knob, value=value, check=difference.check, reason=difference.reason, trial=trial.number)
            )

    def objection(self, config: Config) -> str | None:
        """Return why this config may not be recommended."""
        reasons = (held.reason for held in self.held if _value(config, held.knob) != held.value)
        return self._rejected.get(config) or next(reasons, None)

    def judged(self, trials: Sequence[Trial]) -> list[Trial]:
        """Return the trials, with those that change the training pruned. Their speed and memory still teach."""
        judged = []
        for trial in trials:
            if trial.state == "ok" and trial.purpose != "baseline" and (reason := self.objection(trial.config)):
                trial = trial.model_copy(update={"state": "pruned", "reason": _PREFIX + reason})
            judged.append(trial)
        return judged

    def proof(self, best: Trial, trials: Sequence[Trial]) -> Proof:
        held = tuple(self._with_gain(each, best, trials) for each in self.held)
        if best.purpose == "baseline":
            return Proof(verdict="same", reason="it is your own config", held=held)
        differences = self._compare(best)
        compared = {each.check: float(f"{each.relative:.3g}") for each in differences}
        facts = {"compared": compared, "not_compared": [each for each in CHECKS if each not in compared], "held": held}
        if failure := _first_failure(differences):
            return Proof(verdict="differs", reason=failure.reason, **facts)
        if "gradient norm" in compared:
            return Proof(verdict="same", **facts)
        return Proof(verdict="not_checked", reason=self._why_unchecked(best), **facts)

    def _why_unchecked(self, best: Trial) -> str:
        if not best.fingerprint:
            return "synthetic trials do not run your training"
        if not self.baseline:
            return "your own config took no step to compare with"
        if best.emulated:
            return "an emulated rank has no real gradients"
        return "its first gradients could not be read from the same weights as yours"

    def _with_gain(self, held: Held, best: Trial, trials: Sequence[Trial]) -> Held:
        fastest = max((trial.speed for trial in trials if _value(trial.config, held.knob) != held.value), default=0)
        return held.model_copy(
            update={"gain_forgone": round(fastest / best.speed, 2) if fastest > best.speed else None}
        )


def _first_failure(differences: Sequence[Difference]) -> Difference | None:
    return next((each for each in differences if each.reason), None)
