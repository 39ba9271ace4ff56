"""Assembles a job's result from its trials."""

from collections.abc import Sequence
from typing import Any

from autotune.engines.registry import ENGINES
from autotune.protocol import JobStatus
from autotune.report.diagnoses import diagnoses
from autotune.report.explain import explain, utilisation, warnings, where
from autotune.report.suggestions import explain_infeasible
from autotune.result import NOT_COVERED, Environment, Finalist, Launch, Result
from autotune.search import baseline
from autotune.search.candidates import Candidates
from autotune.search.standings import Standing, standings, winner
from autotune.trainers.launch import launch_for
from autotune.trainers.script import script_launch
from autotune.trial import Trial


def _launch(best: Standing, candidates: Candidates) -> Launch:
    job, facts = candidates.job, candidates.facts
    launch = launch_for(best.config, job, facts.machine, facts.model, baseline=best.trial.purpose == "baseline")
    return script_launch(launch, best.config, job, facts.model.script) if facts.model.script else launch


def build_result(
    status: JobStatus, assumed: dict[str, Any], candidates: Candidates | None, trials: Sequence[Trial]
) -> Result:
    """`candidates` is None until the probe has reported."""
    result = Result(
        **status.model_dump(include={"id", "name", "state", "stop_reason", "error"}),
        explanation=(status.error and status.error.message) or status.waiting_for or "No config has run whole steps.",
        assumed=assumed,
        trials=tuple(trials),
    )
    if not candidates:
        return result
    job, machine = candidates.job, candidates.facts.machine
    ranked = standings(trials)
    best = winner(ranked, screened=job.screened)
    bests = {engine: found for engine in ENGINES if (found := winner(ranked, engine, screened=job.screened))}
    own, own_trial = baseline.standing_of(trials), baseline.shown_trial(trials)
    comparison = baseline.Comparison(own, best) if own and best else None
    if own and comparison and comparison.keep and baseline.may_win(own, candidates):
        best = own
    if best:
        # A tie is settled among different rivals for each file; the overall winner's own file must be the winner.
        bests[best.config.engine] = best
    launches = {engine: _launch(each, candidates) for engine, each in bests.items()}
    update: dict[str, Any] = {
        "baseline": own_trial,
        "best_by_engine": {engine: each.trial for engine, each in bests.items()},
        "launch_by_engine": launches,
        "finalists": tuple(
            Finalist(
                config=each.config,
                tokens_per_s=each.tokens_per_s,
                fidelity=each.trial.fidelity,
                spread=each.spread,
                peak_memory_gib=each.peak_memory_gib,
                trials=tuple(run.number for run in each.runs),
            )
            for each in ranked
            if each.reruns
        ),
        "warnings": tuple(warnings(best, trials, candidates)),
        "environment": Environment(
            **dict(machine),
            nodes=job.hardware.nodes,
            devices_per_node=job.hardware.devices_per_node,
            limit_gib=round(candidates.limit_gib, 3),
            emulated=job.hardware.emulated,
            links=candidates.links,
        ),
    }
    if best:
        update |= {
            "best": best.trial,
            "not_covered": tuple(each for each in NOT_COVERED if not any(each in run.proved for run in best.runs)),
            "launch": launches[best.config.engine],
            "explanation": explain(best, ranked, trials, candidates),
            "model_flops_utilisation": utilisation(best, candidates),
        }
    elif status.state == "infeasible":
        searched = [trial for trial in trials if trial.purpose != "baseline"]
        origin = f"\nThe trials were emulated {where(candidates)}." if job.hardware.emulated and searched else ""
        update["explanation"] = explain_infeasible(candidates, searched) + origin
    if comparison and best:
        update |= {
            "speedup": best.trial.speed / comparison.baseline.trial.speed,
            "speedup_spread": round(comparison.spread, 4),
            "keep_baseline": comparison.keep,
        }
    parts = (
        comparison.verdict if comparison else "",
        update.get("explanation", result.explanation),
        baseline.without_comparison(own_trial, candidates) if own_trial and not comparison else "",
        *diagnoses(best.trial if best else None, own_trial, candidates),
    )
    update["explanation"] = "\n".join(filter(None, parts))
    return result.model_copy(update=update)
