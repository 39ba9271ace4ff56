"""Which queued trial a worker gets."""

import secrets
import time
from collections import Counter, defaultdict
from typing import Any

from sqlalchemy import exists, func, or_, select
from sqlalchemy.orm import Session

from autotune.engines import ENGINES
from autotune.facts import Architecture
from autotune.protocol import PROBE_TIMEOUT_S, Assignment
from autotune.trial import Plan
from autotune_server.queue.fleet import live_workers, obstacle
from autotune_server.queue.jobs import ACTIVE
from autotune_server.records import facts_of, parse_spec, registration_of
from autotune_server.settings import Settings
from autotune_server.tables import PROBE, JobRow, LeaseRow, TrialRow, WorkerRow


def _claimable(worker: WorkerRow) -> tuple[Any, ...]:
    in_pool = or_(JobRow.pool.is_(None), JobRow.pool == worker.pool)
    return TrialRow.state == "queued", TrialRow.job_id == JobRow.id, JobRow.state.in_(ACTIVE), in_pool


def may_have_work(session: Session, worker: WorkerRow) -> bool:
    """Spares an idle worker's polls the write lock."""
    holds = exists().where(LeaseRow.state == "held", LeaseRow.worker_id == worker.id)
    return bool(session.scalar(select(or_(holds, exists().where(*_claimable(worker))))))


def claim(session: Session, settings: Settings, worker: WorkerRow) -> Assignment | None:
    """A worker that already holds a lease gets that one again: its reply was lost, or a peer reserved it."""
    lease = session.scalar(select(LeaseRow).filter_by(state="held", worker_id=worker.id))
    lease = lease or _lease_next(session, settings, worker)
    if not lease:
        return None
    lease.expires_at = time.time() + settings.lease_s
    return _assignment(lease)


def _in_fair_order(session: Session, worker: WorkerRow) -> list[Any]:
    """First the owner who holds the fewest workers, then whoever was served longest ago."""
    first = select(func.min(TrialRow.id)).where(*_claimable(worker)).group_by(TrialRow.job_id).correlate(None)
    columns = (TrialRow.id, TrialRow.number, TrialRow.plan, JobRow.owner, JobRow.spec, JobRow.served_at)
    rows = session.execute(select(*columns).join(JobRow).where(TrialRow.id.in_(first))).all()
    held: Counter[str] = Counter()
    served: dict[str, float] = defaultdict(float)
    if len({row.owner for row in rows}) > 1:
        holdings = select(JobRow.owner, func.count()).select_from(LeaseRow).join(TrialRow).join(JobRow)
        held.update(dict(session.execute(holdings.where(LeaseRow.state == "held").group_by(JobRow.owner)).all()))
        for row in rows:
            served[row.owner] = max(served[row.owner], row.served_at)
    return sorted(rows, key=lambda row: (held[row.owner], served[row.owner], row.served_at, row.id))


def _lease_next(session: Session, settings: Settings, worker: WorkerRow) -> LeaseRow | None:
    for row in _in_fair_order(session, worker):
        job = parse_spec(row.spec)
        limit_gib = row.plan["limit_gib"] if row.plan else 0
        if obstacle(worker, job, limit_gib):
            continue
        members, nodes = [worker], job.hardware.nodes
        if nodes > 1:
            pool = live_workers(session, settings, worker.pool)
            peers = [each for each in pool if each is not worker and not obstacle(each, job, limit_gib)]
            if len(peers) < nodes - 1:
                continue
            if row.number != PROBE:
                busy = set(session.scalars(select(LeaseRow.worker_id).filter_by(state="held")))
                idle = sorted((each for each in peers if each.id not in busy), key=lambda each: -each.last_seen_at)
                members += idle[: nodes - 1]
                if len(members) < nodes:
                    # Stay idle, so that smaller jobs cannot starve this one. Nothing is held, so nothing deadlocks.
                    return None
        return _lease(session, settings, session.get_one(TrialRow, row.id), members)
    return None


def _lease(session: Session, settings: Settings, trial: TrialRow, members: list[WorkerRow]) -> LeaseRow:
    now, attempt = time.time(), secrets.token_hex(8)
    # The worker enforces the timeout. This is for a worker that hangs, yet still sends heartbeats.
    allowed_s = (trial.plan["timeout_s"] if trial.plan else PROBE_TIMEOUT_S) + 2 * settings.lease_s
    made = [
        LeaseRow(
            token=secrets.token_urlsafe(24),
            trial=trial,
            attempt=attempt,
            worker_id=member.id,
            node_rank=node_rank,
            rendezvous=registration_of(members[0]).rendezvous,
            expires_at=now + settings.lease_s,
            allowed_s=allowed_s,
            deadline_at=now + allowed_s,
        )
        for node_rank, member in enumerate(members)
    ]
    session.add_all(made)
    trial.state, trial.worker = "running", ", ".join(registration_of(member).name for member in members)
    trial.job.state, trial.job.served_at = "running", now
    return made[0]


def _assignment(lease: LeaseRow) -> Assignment:
    trial = lease.trial
    job = parse_spec(trial.job.spec)
    probe = Assignment(lease=lease.token, job_id=trial.job_id, job=job)
    if not (trial.plan and (facts := facts_of(trial.job))):
        return probe
    plan = Plan.model_validate(trial.plan)
    return Assignment(
        **probe.model_dump(include={"lease", "job_id"}),
        job=job,
        number=trial.number,
        plan=plan,
        architecture=Architecture.model_validate(facts.model, from_attributes=True),
        engine_file=ENGINES[plan.config.engine].file(plan.config, job, facts.model),
        attempt=lease.attempt,
        node_rank=lease.node_rank,
        rendezvous=lease.rendezvous,
    )
