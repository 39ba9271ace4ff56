"""Turns an assignment into rank processes, and reports on them."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

from autotune.cost.memory import host_sharers
from autotune.engines.base import binds_cores
from autotune.errors import Failure
from autotune.facts import Machine, ModelFacts
from autotune.protocol import PROBE_TIMEOUT_S, Assignment, Finding, JobError, Registration
from autotune.trial import Plan
from autotune_worker.agent.failures import crash, no_verdict, trial_finding, trouble
from autotune_worker.launch.launcher import Launcher
from autotune_worker.launch.spec import LaunchResult, LaunchSpec, LinkTest
from autotune_worker.node import swap
from autotune_worker.node.host import available_host_gib

__all__ = ["measure_links", "perform", "perform_all", "self_test", "trouble"]

log = logging.getLogger(__name__)

# Left to the node, so that the trial is killed before the kernel has to choose.
_HOST_SHARE = 0.95
_BRIEF_LINK_TEST_S = (0.01, 0.02)


def self_test(launcher: Launcher, registration: Registration) -> Registration:
    """Compute and communicate once. Returns the registration with what that showed."""
    if launcher.overlay and "colossalai" in registration.engines:
        launcher.overlay.start()
    ended = launcher.run(LaunchSpec("autotune_worker.tasks:self_test", launcher.machine.devices, timeout_s=300))
    if problem := trouble(ended):
        raise Failure(f"the worker's self-test failed: {problem}\n{ended.log[-2000:]}")
    engines, outside_gib = ended.results[0]
    if "colossalai" in registration.engines:
        ended = launcher.run(LaunchSpec("autotune_worker.tasks:load_engine", "colossalai", timeout_s=300, overlay=True))
        if problem := trouble(ended):
            log.warning("Colossal-AI does not load", extra={"cause": problem})
        engines += () if problem else ("colossalai",)
    machine = registration.machine.model_copy(update={"outside_gib": outside_gib})
    return registration.model_copy(update={"machine": machine, "engines": engines})


def perform(launcher: Launcher, assignment: Assignment, should_stop: Callable[[], bool] = lambda: False) -> Finding:
    return perform_all(launcher, [assignment], should_stop)[0]


def perform_all(
    launcher: Launcher, assignments: Sequence[Assignment], should_stop: Callable[[], bool]
) -> list[Finding]:
    """One piece of work, or several emulated trials side by side."""
    plans = [each.plan for each in assignments if each.plan]
    try:
        if not plans:
            return [_probe(launcher, assignments[0], should_stop)]
        specs = [_trial_spec(each, plan, launcher.machine) for each, plan in zip(assignments, plans, strict=True)]
        results = launcher.run_side_by_side(specs, should_stop)
    except (OSError, EOFError) as error:
        return [Finding(fault=f"the ranks could not be started: {error}")] * len(assignments)
    return [trial_finding(*each) for each in zip(results, specs, plans, strict=True)]


def measure_links(
    launcher: Launcher, test: LinkTest, should_stop: Callable[[], bool] = lambda: False, **place: Any
) -> LaunchResult:
    """`place` holds the LaunchSpec's fields that say which ranks these are, and for how long."""
    spec = LaunchSpec("autotune_worker.probe.links:measure_links", test, **place)
    return launcher.run(spec, should_stop)


def _probe(launcher: Launcher, assignment: Assignment, should_stop: Callable[[], bool]) -> Finding:
    job, measured, links = assignment.job, LaunchResult(), None
    if job.hardware.needed != (1, 1) and (job.hardware.nodes == 1 or assignment.rendezvous):
        test = LinkTest(launcher.machine.name, job.precision, *_BRIEF_LINK_TEST_S)
        timeout_s = min(job.search.trial_timeout_s, PROBE_TIMEOUT_S)
        measured = measure_links(launcher, test, should_stop, timeout_s=timeout_s, **_place(assignment))
        if finding := no_verdict(measured):
            return finding
        # After a hang or a crash the links are assumed, and the trials show what is wrong.
        links = None if trouble(measured) else measured.results[0]
    limit = available_host_gib() * _HOST_SHARE
    spec = LaunchSpec("autotune_worker.tasks:probe", job, timeout_s=PROBE_TIMEOUT_S, host_limit_gib=limit)
    ended = launcher.run(spec, should_stop)
    if finding := no_verdict(ended):
        return finding
    answer = next(iter(ended.results), None)
    if isinstance(answer, ModelFacts):
        return Finding(model=answer, links=links, seconds=ended.seconds + measured.seconds)
    if not isinstance(answer, JobError):
        problem = crash(ended) or "it took too much time or memory"
        answer = JobError(kind="bad_input", field="model", message=f"model cannot be built: {problem}")
    return Finding(error=answer, log=ended.log)


def _place(assignment: Assignment) -> dict[str, Any]:
    hardware = assignment.job.hardware
    meeting = assignment.model_dump(include={"node_rank", "rendezvous", "attempt"})
    return {"ranks": hardware.devices_per_node, "nodes": hardware.nodes, **meeting}


def _trial_spec(assignment: Assignment, plan: Plan, machine: Machine) -> LaunchSpec:
    job = assignment.job
    hardware, ranks = job.hardware, job.hardware.devices_per_node
    here_gib = available_host_gib() * _HOST_SHARE / host_sharers(job, machine) * ranks
    node_gib = min(hardware.host_memory_gib or float("inf"), here_gib)
    return LaunchSpec(
        "autotune_worker.tasks:trial",
        assignment.model_copy(update={"beside": ()}),
        **_place(assignment),
        timeout_s=plan.timeout_s,
        host_limit_gib=node_gib / ranks if plan.emulated else node_gib,
        rank_limit_gib=plan.limit_gib if hardware.device == "cpu" else float("inf"),
        emulating=assignment.links if plan.emulated else None,
        emulated_rank=plan.emulated_rank,
        overlay=plan.config.engine == "colossalai",
        threads=plan.config.cpu_threads,
        bind_cores=binds_cores(plan.config, job),
        nvme_path=hardware.nvme_path if swap.uses_nvme(assignment.engine_file or {}) else None,
    )
