"""Holds all that a job's page shows, whether live or as a report."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property

from sqlalchemy.orm import Session

from autotune.protocol import ENDED, JobStatus
from autotune.result import Result
from autotune.search.candidates import Candidates
from autotune.spec import Job
from autotune.trial import PENDING, Trial
from autotune_server import views
from autotune_server.dashboard.charts import figures
from autotune_server.dashboard.charts.marks import Figure
from autotune_server.dashboard.form.values import as_yaml
from autotune_server.db.records import parse_spec, usable_candidates
from autotune_server.db.tables import JobRow
from autotune_server.settings import Settings


def searched(trials: tuple[Trial, ...]) -> int:
    """Return the finished trials that count against `search.max_trials`."""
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
        status = views.status(session, settings, row)
        return cls(views.result(session, settings, row), status, parse_spec(row.spec), usable_candidates(row))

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
    def asides(self) -> list[str]:
        """Return the findings that a job with no winner still has, which are about its baseline."""
        return [each.text for each in self.result.findings if each.topic not in ("status", "warning")]

    @property
    def job_text(self) -> str:
        return as_yaml(self.job) if self.job else ""

    def files(self, trial: Trial) -> dict[str, str]:
        return views.files(self.result, trial, self.candidates)
