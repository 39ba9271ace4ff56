"""Turns a speed into the hours and the cost of a whole run."""

from autotune.report.findings import Findings, found
from autotune.result import Projection
from autotune.spec import Job


def project(job: Job, tokens: int, tokens_per_s: float) -> Projection:
    hours, price = tokens / tokens_per_s / 3600, job.hardware.price_per_gpu_hour
    return Projection(hours=hours, cost=price and hours * price * job.hardware.ranks)


def whole_run(job: Job, tokens: int, tokens_per_s: float, baseline_tokens_per_s: float | None) -> Findings:
    run = project(job, tokens, tokens_per_s)
    yield found("run_hours", tokens=tokens, hours=run.hours)
    if run.cost:
        yield found("run_cost", cost=run.cost)
    if baseline_tokens_per_s and (today := project(job, tokens, baseline_tokens_per_s)).hours > run.hours:
        yield found("hours_saved", hours=today.hours - run.hours)
        if run.cost and today.cost:
            yield found("cost_saved", cost=today.cost - run.cost)
