"""Serves a job's page, its downloads and its buttons."""

import hashlib
from functools import partial
from typing import Literal

from fastapi import Request, Response
from pydantic import ValidationError
from sqlalchemy import func, select
from sqlalchemy.orm import Session

from autotune.errors import BadInput
from autotune.spec import Budget
from autotune_server import views
from autotune_server.context import Server
from autotune_server.dashboard.context import Person, Posted, page_router
from autotune_server.dashboard.form.values import to_data
from autotune_server.dashboard.job_view import JobView
from autotune_server.dashboard.rendering import page, redirect
from autotune_server.dashboard.report import render_view
from autotune_server.db.records import find_job, parse_spec, trials_of
from autotune_server.db.tables import JobRow, TrialRow
from autotune_server.export import attachment, trials_csv
from autotune_server.queue import jobs
from autotune_server.settings import Settings

router = page_router("/jobs/{job_id}")


def _version(session: Session, settings: Settings, row: JobRow) -> str:
    """Return a key that changes when the page would, and costs far less.

    Queueing and claiming leave the revision alone.
    """
    counted = select(TrialRow.state, func.count(), func.sum(TrialRow.number)).filter_by(job_id=row.id)
    trials = sorted(map(tuple, session.execute(counted.group_by(TrialRow.state))))
    seen = (row.revision, row.state, views.status(session, settings, row).waiting_for, trials)
    return hashlib.sha256(repr(seen).encode()).hexdigest()[:16]


@router.get("")
def job_page(request: Request, server: Server, _: Person, job_id: str, seen: str = "") -> Response:
    """An open page polls with the version that it has seen, and gets 204 until there is a newer one."""
    with server.database.read() as session:
        row = find_job(session, job_id)
        if (version := _version(session, server.settings, row)) == seen:
            return Response(status_code=204)
        view = JobView.of(session, server.settings, row)
    return page(request, "job.html", view=view, version=version, live=True)


@router.get("/report.html")
def download_report(server: Server, _: Person, job_id: str) -> Response:
    with server.database.read() as session:
        view = JobView.of(session, server.settings, find_job(session, job_id))
    return attachment(f"report-{job_id}.html", render_view(view))


@router.get("/result.json")
def download_result(server: Server, _: Person, job_id: str) -> Response:
    with server.database.read() as session:
        result = views.result(session, server.settings, find_job(session, job_id))
    return attachment(f"result-{job_id}.json", result.model_dump_json(indent=2) + "\n")


@router.get("/trials.csv")
def download_trials(server: Server, _: Person, job_id: str) -> Response:
    with server.database.read() as session:
        trials = trials_of(session, find_job(session, job_id).id)
    return attachment(f"trials-{job_id}.csv", trials_csv(trials))


def _budget(now: Budget, form: dict[str, str]) -> Budget:
    """Return only what was changed, so that the other fields still count as assumed."""
    typed = to_data({f"search.{name}": form.get(f"search.{name}", "") for name in Budget.model_fields})
    try:
        asked = Budget.model_validate(typed.get("search", {}))
    except ValidationError as error:
        field, rule = f"search.{error.errors()[0]['loc'][0]}", error.errors()[0]["msg"]
        rule = rule.removeprefix("Value error, ").replace("Input should", "it must")
        raise BadInput(field, f"{field} is {form[field][:80]}, but {rule}") from None
    return Budget(
        **{name: new for name, new in asked.model_dump(exclude_unset=True).items() if new != getattr(now, name)}
    )


@router.post("/{verb}")
def steer(
    request: Request,
    server: Server,
    viewer: Person,
    form: Posted,
    job_id: str,
    verb: Literal["pause", "resume", "cancel"],
) -> Response:
    if verb == "resume":
        with server.database.read() as session:
            budget = _budget(parse_spec(find_job(session, job_id).spec).search, form)
        resume = partial(jobs.resume, settings=server.settings, budget=budget if budget.model_fields_set else None)
        server.steer(viewer.caller, job_id, resume)
    else:
        server.steer(viewer.caller, job_id, jobs.pause if verb == "pause" else jobs.cancel)
    return redirect(request, f"/jobs/{job_id}")
