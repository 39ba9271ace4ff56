"""Jobs as clients see them."""

from collections.abc import Sequence

from sqlalchemy.orm import Session

from autotune.errors import BadInput
from autotune.protocol import JobStatus
from autotune.report.answer import build_result
from autotune.result import Result
from autotune_server.db.records import candidates_of, trials_of
from autotune_server.db.tables import JobRow
from autotune_server.queue.fleet import live_workers, waiting_for
from autotune_server.queue.jobs import ACTIVE
from autotune_server.settings import Settings


def statuses(session: Session, settings: Settings, rows: Sequence[JobRow]) -> list[JobStatus]:
    workers = live_workers(session, settings) if any(row.state in ACTIVE for row in rows) else ()
    return [
        JobStatus.model_validate(row, from_attributes=True).model_copy(
            update={"waiting_for": waiting_for(row, workers)}
        )
        for row in rows
    ]


def status(session: Session, settings: Settings, row: JobRow) -> JobStatus:
    return statuses(session, settings, [row])[0]


def result(session: Session, settings: Settings, row: JobRow) -> Result:
    try:
        candidates = candidates_of(row)
    except BadInput:
        # The planner is about to fail the job for this.
        candidates = None
    return build_result(status(session, settings, row), row.assumed, candidates, trials_of(session, row.id))
