"""Serves the page that compares cards and counts for a job."""

from fastapi import Request, Response

from autotune.errors import BadInput
from autotune.report.plan import checked_choices, typed_choices
from autotune_server.context import Server
from autotune_server.dashboard.charts.plan import cost_against_time
from autotune_server.dashboard.context import Person, page_router
from autotune_server.dashboard.rendering import page
from autotune_server.db.records import find_job
from autotune_server.planner.clusters import plan_of

router = page_router("/jobs/{job_id}/plan")


@router.get("")
def plan_page(
    request: Request, server: Server, _: Person, job_id: str, gpus: str = "", counts: str = "8, 16, 32"
) -> Response:
    with server.database.read() as session:
        name = find_job(session, job_id).name
    plan, problem = None, None
    try:
        plan = (
            plan_of(server.database, job_id, checked_choices(typed_choices(gpus.split(","), counts)))
            if gpus.strip()
            else None
        )
    except BadInput as error:
        problem = error.message
    figures = {"plan": figure} if plan and (figure := cost_against_time(plan)) else {}
    shown = {
        "job_id": job_id,
        "name": name,
        "gpus": gpus,
        "counts": counts,
        "plan": plan,
        "problem": problem,
        "figures": figures,
    }
    return page(request, "plan.html", 422 if problem else 200, **shown)
