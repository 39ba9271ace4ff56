"""Explains with arithmetic why nothing fits, and finds the smallest changes that would fit."""

from collections.abc import Sequence

from autotune.cost.memory import estimate, host_limit_gib, limit_gib
from autotune.facts import Facts
from autotune.knobs import Config
from autotune.report.findings import Findings, found
from autotune.search.candidates import Candidates
from autotune.search.feasibility import Feasibility
from autotune.search.space import Space
from autotune.spec import Job
from autotune.spec.job import Listed, Search
from autotune.trial import MEMORY_FAILURES, Trial

_MAX_RANKS = 1024
_MIN_SEQ_LEN = 16


def explain_infeasible(candidates: Candidates, trials: Sequence[Trial] = ()) -> Findings:
    job, limit = candidates.job, candidates.limit_gib
    host_fits = [each for each in candidates.starts if each.memory.host_memory_gib <= candidates.host_limit_gib]
    smallest = min(host_fits or candidates.starts, key=lambda each: each.memory.allocated_gib)
    memory = smallest.memory
    terms = {name: size for name, size in sorted(memory.terms.items(), key=lambda term: -term[1]) if size >= 0.005}
    terms["fragmentation"] = memory.allocated_gib * (memory.fragmentation - 1)
    terms["outside_the_allocator"] = memory.outside_gib
    yield found(
        "nothing_fits", limit_gib=limit, config=smallest.config.label, peak_gib=memory.peak_memory_gib, terms_gib=terms
    )
    if len(host_fits) < len(candidates.starts):
        least = min(each.memory.host_memory_gib for each in candidates.starts if each not in host_fits)
        kind = "offload_needs_host" if host_fits else "host_too_small"
        yield found(kind, needed_gib=least, limit_gib=candidates.host_limit_gib)
    if failed := [trial for trial in trials if trial.state in MEMORY_FAILURES]:
        yield found("trials_out_of_memory", failed=len(failed), trials=len(trials), reason=failed[-1].reason)
    # If a trial failed where the estimate said it would fit, the estimate is low by at least this much.
    feasibility = Feasibility(candidates, trials)
    fills = [feasibility.fill(candidates[trial.config]) for trial in failed if trial.state == "out_of_memory"]
    doubt = max(1.1 / min(fills), 1) if fills and min(fills) < 1 else 1
    changes = list(_changes(job, candidates.facts, doubt))
    if host_fits:
        needed = memory.peak_if(doubt) / (1 - job.search.headroom)
        changes.append(found("larger_devices", memory_gib=needed + 0.05))
    on_device = [each for each in candidates.starts if each.memory.peak_memory_gib * doubt <= limit]
    on_device = [each for each in on_device if each not in host_fits]
    if hosted := min(on_device, key=lambda each: each.memory.host_memory_gib, default=None):
        changes.append(
            found("add_host_memory", host_gib=hosted.memory.host_memory_gib + 0.05, config=hosted.config.label)
        )
    yield from (found("suggestions"), *changes) if changes else (found("add_both"),)


def _fitting(job: Job, facts: Facts, doubt: float, length_share: float = 1) -> Config | None:
    """Return the plainest config that fits, at the smallest micro-batch."""
    space = Space(job, facts.model, facts.machine)
    limit, host_limit = limit_gib(job, facts.machine), host_limit_gib(job, facts.machine)
    micro_batch = min(space.accumulations, default=0)
    shapes = [(family, shape) for family in space.families for shape in space.shapes(family)]
    for family, shape in sorted(shapes, key=lambda item: list(item[1].values())[::-1]):
        if shape["micro_batch"] == micro_batch:
            divided = space.placements(family, shape, unpinned=True) if shape["offload_optimizer"] else []
            for config in (lean := space.make(family, shape, lean=True), *divided, space.at_any_price(lean)):
                memory = estimate(config, job, facts, length_share)
                if memory.peak_if(doubt) <= limit and memory.host_memory_gib <= host_limit:
                    return config
    return None


def _changes(job: Job, facts: Facts, doubt: float) -> Findings:
    if config := _fitting(job.changed("search", space=Listed(), engines=Search().engines), facts, doubt):
        yield found("widen_space", config=config.label)

    if not job.search.kernels and (config := _fitting(job.changed("search", kernels=True), facts, doubt)):
        yield from [found("allow_kernels", config=config.label)] * (not config.plain)
    if not job.allows_edits and (config := _fitting(job.changed("search", edits=True), facts, doubt)):
        yield from [found("allow_edits", config=config.label)] * config.needs_edits

    with_drive = job.changed("hardware", nvme_path="/")
    if not job.hardware.nvme_path and (config := _fitting(with_drive, facts, doubt)) and config.on_nvme:
        room_gib = estimate(config, with_drive, facts).nvme_gib + 0.05
        yield found("add_drive", drive_gib=room_gib, config=config.label)

    share = 0.5
    while job.training.seq_len * share >= _MIN_SEQ_LEN:
        if config := _fitting(job, facts, doubt, share):
            yield found("shorten", seq_len=int(job.training.seq_len * share), config=config.label)
            break
        share /= 2

    larger = job
    while larger.hardware.ranks * 2 <= _MAX_RANKS:
        hardware = larger.hardware
        grown = "devices_per_node" if hardware.devices_per_node <= 4 and hardware.nodes == 1 else "nodes"
        larger = larger.changed("hardware", **{grown: getattr(hardware, grown) * 2})
        unit = larger.dims().data_parallel * min(job.search.space.micro_batch or (1,))
        batch = -(-job.training.batch_bounds[0] // unit) * unit
        larger = larger.changed("training", global_batch=batch)
        if config := _fitting(larger, facts, doubt):
            yield found("add_devices", devices=larger.hardware.ranks, global_batch=batch, config=config.label)
            break
