"""Compares cards and counts for a job that a worker has probed. The server cannot trace a model itself."""

from autotune.errors import BadInput
from autotune.report.plan import Choices, plan_clusters
from autotune.result import ClusterPlan
from autotune_server.db.records import facts_of, parse_spec
from autotune_server.db.tables import JobRow


def plan_of(row: JobRow, choices: Choices) -> ClusterPlan:
    job = parse_spec(row.spec)
    if not (facts := facts_of(row)):
        raise BadInput("job_id", f"job {row.id} has not been probed yet; wait for a worker, or use `autotune plan`")
    # The stored facts hold only at the precision in which they were probed.
    return plan_clusters(job.changed("training", precision=job.precision), facts.model, choices)
