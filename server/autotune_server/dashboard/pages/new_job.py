"""Serves the form that starts a job."""

import hashlib
import secrets
from collections.abc import Mapping
from typing import Any

from fastapi import Request, Response

from autotune.errors import BadInput
from autotune.spec.text import MAX_BYTES
from autotune.trainers.reading import review
from autotune_server.context import Parts, Server
from autotune_server.dashboard.context import Person, Posted, page_router
from autotune_server.dashboard.form.hardware import hardware_presets
from autotune_server.dashboard.form.inputs import INPUTS
from autotune_server.dashboard.form.reading import Mistakes, pasted_warnings, read_job, spread_out
from autotune_server.dashboard.form.values import cloned
from autotune_server.dashboard.rendering import page, redirect
from autotune_server.db.records import find_job, parse_spec, registration_of
from autotune_server.queue import fleet, jobs
from autotune_server.refusals import TooMany

router = page_router("/jobs/new")


def _findings(values: Mapping[str, str]) -> dict[str, Any]:
    if not (text := values.get("baseline.text", "")).strip():
        return {"review": None, "unreadable": None}
    try:
        return {"review": review(text, values.get("baseline.file") or "the baseline"), "unreadable": None}
    except BadInput as error:
        return {"review": None, "unreadable": error.message}


def _form(
    request: Request, server: Parts, values: Mapping[str, str], errors: dict[str, str] | None = None, note: str = ""
) -> Response:
    with server.database.read() as session:
        connected = [registration_of(row).machine for row in fleet.live_workers(session, server.settings)]
    return page(
        request,
        "new_job.html",
        # htmx would not show a 422.
        422 if errors and "hx-request" not in request.headers else 200,
        inputs=INPUTS,
        values=values,
        errors=errors or {},
        note=note,
        defaults={"hardware.device": server.settings.default_device},
        presets=hardware_presets(connected),
        nonce=secrets.token_hex(8),
        max_bytes=MAX_BYTES,
        **_findings(values),
    )


@router.get("")
def new_job_page(request: Request, server: Server, _: Person, clone: str = "") -> Response:
    if not clone:
        return _form(request, server, {})
    with server.database.read() as session:
        row = find_job(session, clone)
        values = cloned(parse_spec(row.spec), row.assumed)
    return _form(request, server, values, note=f"A copy of {row.name} ({row.id}). Change what you like, then start it.")


@router.post("")
def post_job(request: Request, server: Server, viewer: Person, form: Posted) -> Response:
    """`action` is `fill`, `check`, or by default `start`."""
    action, device = form.get("action"), server.settings.default_device
    try:
        warned = pasted_warnings(form)
        if action == "fill":
            form = spread_out(form, device)
        job = read_job(form, device)
    except Mistakes as mistakes:
        return _form(request, server, form, mistakes.messages)
    if action in ("fill", "check"):
        return _form(request, server, form, note=" ".join(("The job is valid. It has not been started.", *warned)))
    # A second click makes no second job, while going back to change something does.
    sent = f"{form.get('nonce') or secrets.token_hex(8)}{job.model_dump_json()}"
    key = f"form-{hashlib.sha256(sent.encode()).hexdigest()[:32]}"
    try:
        with server.database.write() as session:
            job_id = jobs.submit(session, server.settings, viewer.caller.name, job, key).id
    except TooMany as error:
        return _form(request, server, form, {"": str(error)})
    server.scheduler.wake()
    return redirect(request, f"/jobs/{job_id}")


@router.post("/findings")
def post_baseline(request: Request, form: Posted) -> Response:
    return page(request, "findings.html", **_findings(form))
