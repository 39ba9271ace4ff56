"""Says which earlier jobs a search drew on. Of other owners' jobs it tells only the number."""

from collections.abc import Sequence

from autotune.report.findings import Findings, found
from autotune.result import DrewOn, EarlierJob
from autotune.search.candidates import Candidates
from autotune.search.reuse.evidence import Earlier
from autotune.search.reuse.kinship import Relation
from autotune.search.reuse.recall import Recall
from autotune.trial import Trial

_RELATIONS: dict[Relation, str] = {
    "same_job": "the same job",
    "other_batch": "another global batch",
    "same_model": "the same model",
    "same_family": "a model of the same family",
}


def drew_on(earlier: Earlier) -> DrewOn | None:
    if not earlier.sources:
        return None
    own = [each for each in earlier.sources if each.id]
    return DrewOn(
        trials=sum(each.trials for each in earlier.sources),
        jobs=tuple(EarlierJob.model_validate(each, from_attributes=True) for each in own),
        other_owners_jobs=len(earlier.sources) - len(own),
    )


def reuse_findings(earlier: Earlier, trials: Sequence[Trial], candidates: Candidates) -> Findings:
    if earlier.sources:
        jobs = [f"{each.name} ({each.id}, {_RELATIONS[each.relation]})" for each in earlier.sources if each.id]
        if others := len(earlier.sources) - len(jobs):
            jobs.append("one job of another owner" if others == 1 else f"{others} jobs of other owners")
        yield found("drew_on", trials=sum(each.trials for each in earlier.sources), jobs=jobs)
        if Recall(candidates, earlier).is_contradicted(trials):
            yield found("earlier_dropped")
    for problem in earlier.problems:
        yield found("reuse_problem", problem=problem)
