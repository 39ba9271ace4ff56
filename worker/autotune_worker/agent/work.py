"""Turns an assignment into rank processes, and reports on them."""

import logging
from collections.abc import Callable, Sequence

from autotune.cost.memory import host_sharers
from autotune.engines.base import binds_cores, knob_environment
from autotune.engines.registry import ENGINES
from autotune.errors import Failure
from autotune.facts import Machine, ModelFacts
from autotune.knobs import SEPARATE_INSTALLS
from autotune.protocol import Assignment, Finding, JobError, Registration, probe_timeout_s
from autotune.spec import Job
from autotune.trial import Plan
from autotune_worker.agent.collectives import advice, hang, measure_links, place_of, try_collectives
from autotune_worker.agent.failures import crash, no_verdict, trial_finding, trouble
from autotune_worker.launch.launcher import Launcher
from autotune_worker.launch.output import users_line
from autotune_worker.launch.rank import Raised
from autotune_worker.launch.spec import LaunchResult, LaunchSpec
from autotune_worker.node.host import available_host_gib

__all__ = ["measure_links", "perform", "perform_all", "self_test", "trouble"]

log = logging.getLogger(__name__)

# Left to the node, so that the trial is killed before the kernel has to choose.
_HOST_SHARE = 0.95
_SELF_TEST_S = 300


def self_test(launcher: Launcher, registration: Registration) -> Registration:
    """Compute and communicate once, and return the registration with what that showed.

    If forked ranks fail and spawned ones pass, the launcher spawns its ranks from now on.
    """
    if cause := registration.machine.unusable_gpus:
        log.warning("leaving out GPUs", extra={"cause": cause, "device": registration.machine.device})
    separate = [engine for engine in registration.engines if engine in SEPARATE_INSTALLS]
    if launcher.separate and separate:
        launcher.separate.start()
    spec = LaunchSpec("autotune_worker.tasks:self_test", launcher.machine.devices, timeout_s=_SELF_TEST_S)
    ended, slow_start = _attempt(launcher, spec)
    if slow_start:
        launcher.forks, slow_start = False, f"forked ranks do not work here ({slow_start})"[:1000]
        log.warning("spawning ranks, which is slower", extra={"cause": slow_start})
        ended, problem = _attempt(launcher, spec)
        if problem:
            raise Failure(f"the worker's self-test failed: {problem}\n{ended.log_tail or ''}")
    engines, outside_gib = ended.results[0]
    for engine in separate:
        spec = LaunchSpec("autotune_worker.tasks:load_engine", engine, timeout_s=_SELF_TEST_S, separate=True)
        if problem := _attempt(launcher, spec)[1]:
            log.warning("an engine does not load", extra={"engine": engine, "cause": problem})
        engines += () if problem else (engine,)
    machine = registration.machine.model_copy(update={"outside_gib": outside_gib, "slow_start": slow_start})
    return registration.model_copy(update={"machine": machine, "engines": engines})


def _attempt(launcher: Launcher, spec: LaunchSpec) -> tuple[LaunchResult, str | None]:
    """Return how the ranks ended, and what went wrong if anything did."""
    try:
        ended = launcher.run(spec)
    except (OSError, EOFError) as error:
        return LaunchResult(), f"the ranks could not be started: {error!r}"
    return ended, trouble(ended)


def perform(launcher: Launcher, assignment: Assignment, should_stop: Callable[[], bool] = lambda: False) -> Finding:
    return perform_all(launcher, [assignment], should_stop)[0]


def perform_all(
    launcher: Launcher, assignments: Sequence[Assignment], should_stop: Callable[[], bool]
) -> list[Finding]:
    """Run one piece of work, or several emulated trials side by side."""
    plans = [each.plan for each in assignments if each.plan]
    try:
        if not plans:
            return [_probe(launcher, assignments[0], should_stop)]
        specs = [_trial_spec(each, plan, launcher.machine) for each, plan in zip(assignments, plans, strict=True)]
        results = launcher.run_side_by_side(specs, should_stop)
        findings = [trial_finding(*each) for each in zip(results, specs, plans, strict=True)]
        if (first := findings[0]).outcome and first.outcome.state == "timeout" and _has_links(assignments[0]):
            # Links that worked at the probe, perhaps on other nodes, may hang now. That is no verdict on the config.
            tried = try_collectives(launcher, assignments[0], should_stop)
            if cause := hang(tried, assignments[0].job.hardware):
                return [Finding(fault=cause, log=tried.whole_log)]
    except (OSError, EOFError) as error:
        return [Finding(fault=f"the ranks could not be started: {error}")] * len(assignments)
    return findings


def _has_links(assignment: Assignment) -> bool:
    hardware, plan = assignment.job.hardware, assignment.plan
    real = hardware.needed != (1, 1) and not (plan and plan.emulated)
    return real and (hardware.nodes == 1 or bool(assignment.rendezvous))


def _probe(launcher: Launcher, assignment: Assignment, should_stop: Callable[[], bool]) -> Finding:
    job, measured, links = assignment.job, LaunchResult(), None
    if _has_links(assignment):
        measured = try_collectives(launcher, assignment, should_stop)
        if cause := hang(measured, job.hardware):
            return _failed(JobError(kind="machine", message=cause), measured)
        if finding := no_verdict(measured):
            # A peer's death looks the same from here, so the server tries again before it gives up.
            broke = finding.fault and any(isinstance(each, Raised) for each in measured.results)
            fault = f"{finding.fault}. {advice(job.hardware.device, job.hardware.nodes)}"
            return finding.model_copy(update={"fault": fault}) if broke else finding
        # They work, but could not be timed, as with too little memory for the largest messages.
        links = None if trouble(measured) else measured.results[0]
    limit = available_host_gib() * _HOST_SHARE
    spec = LaunchSpec("autotune_worker.tasks:probe", job, timeout_s=probe_timeout_s(job), host_limit_gib=limit)
    ended = launcher.run(spec, should_stop)
    if finding := no_verdict(ended):
        return finding
    answer = next(iter(ended.results), None)
    if isinstance(answer, ModelFacts):
        return Finding(model=answer, links=links, seconds=ended.seconds + measured.seconds)
    if isinstance(answer, Finding):
        return answer
    if ended.cut == "deadline" and ended.progress.doing:
        return Finding(fault=f"the probe was still {ended.progress.doing} after {spec.timeout_s:g} s", elsewhere=True)
    return _failed(answer if isinstance(answer, JobError) else _unbuilt(job, ended), ended)


def _unbuilt(job: Job, ended: LaunchResult) -> JobError:
    if ended.cut == "deadline" and (field := job.model.own_code):
        message = (
            f"{field} had not given its model after {job.search.trial_timeout_s:g} s, and was stopped; "
            f"raise search.trial_timeout_s if it needs longer{users_line(ended.stacks)}"
        )
        return JobError(kind="bad_input", field=field, message=message)
    problem = crash(ended) or f"it took too much {'time' if ended.cut == 'deadline' else 'memory'}"
    return JobError(kind="bad_input", field="model", message=f"model cannot be built: {problem}")


def _failed(error: JobError, ended: LaunchResult) -> Finding:
    return Finding(error=error.model_copy(update={"log_tail": ended.log_tail}), log=ended.whole_log)


def _trial_spec(assignment: Assignment, plan: Plan, machine: Machine) -> LaunchSpec:
    job = assignment.job
    hardware, ranks = job.hardware, job.hardware.devices_per_node
    here_gib = available_host_gib() * _HOST_SHARE / host_sharers(job, machine) * ranks
    node_gib = min(hardware.host_memory_gib or float("inf"), here_gib)
    return LaunchSpec(
        "autotune_worker.tasks:trial",
        assignment.model_copy(update={"beside": ()}),
        **place_of(assignment),
        timeout_s=plan.timeout_s,
        host_limit_gib=node_gib / ranks if plan.emulated else node_gib,
        rank_limit_gib=plan.limit_gib if hardware.device == "cpu" else float("inf"),
        emulating=assignment.links if plan.emulated else None,
        emulated_rank=plan.emulated_rank,
        separate=plan.config.engine in SEPARATE_INSTALLS,
        env=knob_environment(plan.config, machine),
        threads=plan.config.cpu_threads,
        bind_cores=binds_cores(plan.config, job),
        nvme_path=hardware.nvme_path if ENGINES[plan.config.engine].uses_drive(assignment.engine_file or {}) else None,
    )
