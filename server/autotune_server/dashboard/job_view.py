"""All that a job's page shows, whether live or as a report."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property

from sqlalchemy.orm import Session

from autotune.errors import BadInput
from autotune.protocol import ENDED, JobStatus
from autotune.result import Result
from autotune.search.candidates import Candidates
from autotune.spec import Job
from autotune.trainers.exports import downloads
from autotune.trial import PENDING, Trial
from autotune_server import views
from autotune_server.dashboard.charts import figures
from autotune_server.dashboard.charts.marks import Figure
from autotune_server.dashboard.form.values import as_yaml
from autotune_server.db.records import candidates_of, parse_spec
from autotune_server.db.tables import JobRow
from autotune_server.settings import Settings


def files_of(trial: Trial, candidates: Candidates) -> dict[str, str]:
    return downloads(trial.config, candidates.job, candidates.facts.model, baseline=trial.purpose == "baseline")


def searched(trials: tuple[Trial, ...]) -> int:
    """The finished trials that count against `search.max_trials`."""
    return sum(trial.purpose == "search" and trial.state not in (*PENDING, "cancelled") for trial in trials)


@dataclass(frozen=True)
class JobView:
    """A result alone makes a page. The rest adds the downloads, the estimates and the job's own text."""

    result: Result
    status: JobStatus | None = None
    job: Job | None = None
    candidates: Candidates | None = None

    @classmethod
    def of(cls, session: Session, settings: Settings, row: JobRow) -> "JobView":
        try:
            candidates = candidates_of(row)
        except BadInput:
            # The planner is about to fail the job for this.
            candidates = None
        status = views.status(session, settings, row)
        return cls(views.result(session, settings, row), status, parse_spec(row.spec), candidates)

    @property
    def ended(self) -> bool:
        return self.result.state in ENDED

    @property
    def searched(self) -> int:
        return searched(self.result.trials)

    @cached_property
    def states(self) -> Counter[str]:
        return Counter(trial.state for trial in self.result.trials)

    @cached_property
    def figures(self) -> dict[str, Figure]:
        return figures(self.result, self.candidates)

    @property
    def job_text(self) -> str:
        return as_yaml(self.job) if self.job else ""

    def files(self, trial: Trial) -> dict[str, str]:
        return files_of(trial, self.candidates) if self.candidates else {}
