"""Compares cards and counts for a job that a worker has probed. The server cannot trace a model itself."""

from autotune.errors import BadInput
from autotune.report.plan import Choices, plan_clusters
from autotune.result import ClusterPlan
from autotune_server.db.database import Database
from autotune_server.db.records import facts_of, find_job, parse_spec


def plan_of(database: Database, job_id: str, choices: Choices) -> ClusterPlan:
    with database.read() as session:
        row = find_job(session, job_id)
        job, facts = parse_spec(row.spec), facts_of(row)
    if not facts:
        raise BadInput("job_id", f"job {job_id} has not been probed yet; wait for a worker, or use `autotune plan`")
    # The stored facts hold only at the precision in which they were probed.
    return plan_clusters(job.changed("training", precision=job.precision), facts.model, choices)
