"""Serves the comparison of cards and counts."""

from typing import Annotated

from fastapi import APIRouter

from autotune.report.plan import Choices
from autotune.result import ClusterPlan
from autotune.values import Label
from autotune_server.api import examples
from autotune_server.context import Server, User
from autotune_server.planner.clusters import plan_of

router = APIRouter(tags=["planning"])


class PlanRequest(Choices):
    job_id: Label
    """The plan is for this job's model and batch. A worker must have probed it."""


@router.post("/plan")
def plan(server: Server, _: User, request: Annotated[PlanRequest, examples.PLAN]) -> ClusterPlan:
    """Estimate the best config, its speed, hours and cost for each card and count."""
    return plan_of(server.database, request.job_id, request)
