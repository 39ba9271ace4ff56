"""Assembles a job's result from its trials."""

from collections.abc import Sequence
from typing import Any

from autotune.engines import ENGINES
from autotune.engines.launch import launch_for
from autotune.protocol import JobStatus
from autotune.result import Environment, Finalist, Result
from autotune.search.candidates import Candidates
from autotune.search.explain import explain, utilisation, warnings
from autotune.search.remedies import explain_infeasible
from autotune.search.standings import standings, winner
from autotune.trial import Trial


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
    best = winner(ranked)
    bests = {engine: found for engine in ENGINES if (found := winner(ranked, engine))}
    if best:
        # A tie is settled among different rivals for each file; the overall winner's own file must be the winner.
        bests[best.config.engine] = best
    launches = {engine: launch_for(each.config, job, machine) for engine, each in bests.items()}
    update = {
        "best_by_engine": {engine: each.trial for engine, each in bests.items()},
        "launch_by_engine": launches,
        "finalists": tuple(
            Finalist(
                config=each.config,
                tokens_per_s=each.tokens_per_s,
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
        ),
    }
    if best:
        update |= {
            "best": best.trial,
            "launch": launches[best.config.engine],
            "explanation": explain(best, ranked, trials, candidates),
            "model_flops_utilisation": utilisation(best, candidates),
        }
    elif status.state == "infeasible":
        update["explanation"] = explain_infeasible(candidates, trials)
    return result.model_copy(update=update)
