"""Says what a search drew on. The sentences name no job, since reports and watch links are passed on."""

import re
from collections.abc import Sequence

from autotune.report.findings import Findings, found
from autotune.result import DrewOn, EarlierJob
from autotune.search.candidates import Candidates
from autotune.search.reuse.evidence import Earlier
from autotune.search.reuse.recall import Recall
from autotune.trial import Trial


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
        jobs = ["one other job" if len(earlier.sources) == 1 else f"{len(earlier.sources)} other jobs"]
        yield found("drew_on", trials=sum(each.trials for each in earlier.sources), jobs=jobs)
        if Recall(candidates, earlier).is_contradicted(trials):
            yield found("earlier_dropped")
    for problem in earlier.problems:
        # A stored record's file is named after its job.
        yield found("reuse_problem", problem=re.sub(r"[0-9a-f]{8}(?=\.json)", "*", problem))
