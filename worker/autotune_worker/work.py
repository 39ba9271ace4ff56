"""Turns an assignment into rank processes, and the way they ended into a finding."""

import signal
from collections.abc import Callable

from autotune.errors import Failure
from autotune.facts import ModelFacts
from autotune.protocol import PROBE_TIMEOUT_S, Assignment, Finding, JobError, Registration
from autotune.spec import Job
from autotune.trial import Outcome, Plan, TrialState, merge
from autotune_worker.launcher import Ending, Launcher, Order
from autotune_worker.machine import available_host_gib
from autotune_worker.rank import CANNOT_WRITE, Raised

# Left to the node, so that the trial is killed before the kernel has to choose.
_HOST_SHARE = 0.95
_PREEMPTED = (-signal.SIGTERM, -signal.SIGINT, -signal.SIGHUP, 255)


def self_test(launcher: Launcher, registration: Registration) -> Registration:
    """Compute and communicate once. Returns the registration with what that showed."""
    ending = launcher.run(Order("autotune_worker.tasks:self_test", launcher.machine.devices, timeout_s=300))
    if problem := _machine_fault(ending) or _crash(ending) or ending.cut:
        raise Failure(f"the worker's self-test failed: {problem}\n{ending.log[-2000:]}")
    engines, outside_gib = ending.results[0]
    machine = registration.machine.model_copy(update={"outside_gib": outside_gib})
    return registration.model_copy(update={"machine": machine, "engines": engines})


def perform(launcher: Launcher, assignment: Assignment, should_stop: Callable[[], bool] = lambda: False) -> Finding:
    job, plan = assignment.job, assignment.plan
    order = _trial_order(assignment, plan) if plan else _probe_order(job)
    try:
        ending = launcher.run(order, should_stop)
    except (OSError, EOFError) as error:
        return Finding(fault=f"the ranks could not be started: {error}")
    if ending.cut == "stopped":
        return Finding(handed_back=True)
    if fault := _machine_fault(ending):
        return Finding(fault=fault, log=ending.log)
    if plan:
        return Finding(outcome=_outcome(ending, order, plan), log=ending.log, seconds=ending.seconds)
    answer = next(iter(ending.results), None)
    if isinstance(answer, ModelFacts):
        return Finding(model=answer, seconds=ending.seconds)
    if not isinstance(answer, JobError):
        problem = _crash(ending) or "it took too much time or memory"
        answer = JobError(kind="bad_input", field="model", message=f"model cannot be built: {problem}")
    return Finding(error=answer, log=ending.log)


def _probe_order(job: Job) -> Order:
    limit = available_host_gib() * _HOST_SHARE
    return Order("autotune_worker.tasks:probe", job, timeout_s=PROBE_TIMEOUT_S, host_limit_gib=limit)


def _trial_order(assignment: Assignment, plan: Plan) -> Order:
    hardware = assignment.job.hardware
    return Order(
        "autotune_worker.tasks:trial",
        assignment,
        ranks=hardware.devices_per_node,
        nodes=hardware.nodes,
        node_rank=assignment.node_rank,
        rendezvous=assignment.rendezvous,
        attempt=assignment.attempt,
        timeout_s=plan.timeout_s,
        host_limit_gib=min(hardware.host_memory_gib or float("inf"), available_host_gib() * _HOST_SHARE),
        rank_limit_gib=plan.limit_gib if hardware.device == "cpu" else float("inf"),
    )


def _machine_fault(ending: Ending) -> str | None:
    if ending.cut == "compiling":
        return "compiling DeepSpeed's operators did not end"
    if CANNOT_WRITE in ending.exit_codes.values():
        return "a rank could not write to the work folder; is its disk full?"
    if any(code in _PREEMPTED for code in ending.exit_codes.values()):
        return "a rank was ended from outside, as by a preemption"
    return next((result.summary for result in ending.results if isinstance(result, Raised) and result.machine), None)


def _crash(ending: Ending) -> str | None:
    for index, code in ending.exit_codes.items():
        return f"rank {index} " + (
            f"died of signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exited {code}"
        )
    return next((result.summary for result in ending.results if isinstance(result, Raised)), None)


def _failures(ending: Ending, order: Order, plan: Plan) -> list[tuple[TrialState, str]]:
    """What the launcher saw, as opposed to what the ranks reported."""
    found: list[tuple[TrialState, str]] = []
    if ending.cut == "rank_memory":
        found.append(("out_of_memory", f"a rank's resident memory passed the limit of {plan.limit_gib:.2f} GiB"))
    if ending.cut == "host_memory":
        found.append(("host_out_of_memory", f"the ranks passed the host limit of {order.host_limit_gib:.1f} GiB"))
    if ending.cut == "deadline" and plan.ends_budget:
        found.append(("cancelled", "the job's time ran out"))
    elif ending.cut == "deadline":
        found.append(("timeout", f"it did not finish in {plan.timeout_s:g} s; see search.trial_timeout_s"))
    if -signal.SIGKILL in ending.exit_codes.values():
        found.append(("host_out_of_memory", "a rank got SIGKILL, as the kernel sends when host memory runs out"))
    if crash := _crash(ending):
        found.append(("crashed", crash))
    return found


def _outcome(ending: Ending, order: Order, plan: Plan) -> Outcome:
    reported = [result for result in ending.results if isinstance(result, Outcome)]
    outcome = merge([*reported, *(Outcome(state=state, reason=why) for state, why in _failures(ending, order, plan))])
    # The ranks know their true peaks; polling sees those that never reported.
    host_gib = max(ending.host_gib, sum(result.host_memory_gib or 0 for result in reported))
    update = {"seconds": round(ending.seconds, 3), "host_memory_gib": round(host_gib, 3)}
    if outcome.state == "ok" and host_gib > order.host_limit_gib:
        reason = f"the ranks peaked at {host_gib:.1f} GiB, over the host limit of {order.host_limit_gib:.1f} GiB"
        outcome = Outcome(state="host_out_of_memory", reason=reason)
    tail = None if outcome.state in ("ok", "pruned") else ending.log[-4000:]
    return outcome.model_copy(update={**update, "log_tail": tail})
