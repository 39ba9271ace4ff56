"""Finds what a user should know before trusting a result."""

import statistics
from collections.abc import Sequence

from autotune.engines.registry import ENGINES
from autotune.report.findings import Findings, found
from autotune.search.candidates import Candidates
from autotune.search.standings import Standing
from autotune.trainers.launch import decided_arguments, without_flag
from autotune.trial import BROKEN, Trial

_NORM_FACTOR = 2
_NOISY = 0.05


def warnings(best: Standing | None, trials: Sequence[Trial], candidates: Candidates) -> Findings:
    norms = {trial.number: trial.grad_norm for trial in trials if trial.grad_norm}
    usual = statistics.median(norms.values()) if len(norms) > 2 else None
    for number, norm in norms.items():
        if usual and not usual / _NORM_FACTOR < norm < usual * _NORM_FACTOR:
            yield found("odd_norm", trial=number, norm=norm, usual=usual)
    for each in (trial for trial in trials if trial.state in BROKEN):
        yield found("broken_trial", trial=each.number, config=each.config.label, state=each.state, reason=each.reason)
    if len(drivers := {trial.driver or "unknown" for trial in trials if trial.tokens_per_s}) > 1:
        yield found("mixed_drivers", drivers=sorted(drivers))
    if candidates.job.hardware.emulated:
        yield found("emulation")
    if best:
        yield from (found("trial_note", message=note) for note in best.trial.notes)
        if not best.reruns and best.trial.purpose != "baseline":
            yield found("not_rerun")
        if (best.spread or 0) > _NOISY:
            yield found("noisy", spread=best.spread)
        yield from (
            found("no_flag", argument=name) for name in without_flag(decided_arguments(best.config, candidates.job))
        )
        if caveat := ENGINES[best.config.engine].caveat(best.config, candidates.job):
            yield found("engine_caveat", message=caveat)
    if not candidates.facts.model.traced:
        yield found("untraced")
    if reason := candidates.facts.machine.slow_start:
        yield found("slow_start", reason=reason)
