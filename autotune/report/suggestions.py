"""When nothing fits: the arithmetic, and the smallest changes that would fit."""

from collections.abc import Iterator, Sequence

from autotune.cost.memory import estimate, host_limit_gib, limit_gib
from autotune.facts import Facts
from autotune.knobs import Config
from autotune.search.candidates import Candidates
from autotune.search.feasibility import Feasibility
from autotune.search.space import Space
from autotune.spec import Job
from autotune.spec.job import Listed
from autotune.trial import MEMORY_FAILURES, Trial

_MAX_RANKS = 1024
_MIN_SEQ_LEN = 16


def explain_infeasible(candidates: Candidates, trials: Sequence[Trial] = ()) -> str:
    job, limit = candidates.job, candidates.limit_gib
    host_fits = [each for each in candidates.starts if each.memory.host_memory_gib <= candidates.host_limit_gib]
    smallest = min(host_fits or candidates.starts, key=lambda each: each.memory.allocated_gib)
    memory = smallest.memory
    terms = sorted(memory.terms.items(), key=lambda term: -term[1])
    parts = [f"{name.replace('_', ' ')} {size:.2f}" for name, size in terms if size >= 0.005]
    parts += [f"fragmentation {memory.allocated_gib * (memory.fragmentation - 1):.2f}"]
    parts += [f"outside the allocator {memory.outside_gib:.2f}"]
    lines = [
        f"Nothing fits in {limit:.2f} GiB a device. The smallest config ({smallest.config.label}) is estimated at "
        f"{memory.peak_memory_gib:.2f} GiB: {' + '.join(parts)}."
    ]
    if len(host_fits) < len(candidates.starts):
        least = min(each.memory.host_memory_gib for each in candidates.starts if each not in host_fits)
        lines.append(
            f"{'Configs that offload more need' if host_fits else 'It also needs'} at least {least:.2f} GiB of host "
            f"memory, and a node has {candidates.host_limit_gib:.2f}."
        )
    if failed := [trial for trial in trials if trial.state in MEMORY_FAILURES]:
        lines.append(f"{len(failed)} of {len(trials)} trials ran out of memory; the last because {failed[-1].reason}.")
    # If a trial failed where the estimate said it would fit, the estimate is low by at least this much.
    feasibility = Feasibility(candidates, trials)
    fills = [feasibility.fill(candidates[trial.config]) for trial in failed if trial.state == "out_of_memory"]
    doubt = max(1.1 / min(fills), 1) if fills and min(fills) < 1 else 1
    changes = list(_changes(job, candidates.facts, doubt))
    if host_fits:
        needed = memory.peak_if(doubt) / (1 - job.search.headroom)
        changes.append(f"devices with at least {needed + 0.05:.1f} GiB")
    on_device = [each for each in candidates.starts if each.memory.peak_memory_gib * doubt <= limit]
    on_device = [each for each in on_device if each not in host_fits]
    if hosted := min(on_device, key=lambda each: each.memory.host_memory_gib, default=None):
        changes.append(f"{hosted.memory.host_memory_gib + 0.05:.1f} GiB of host memory a node ({hosted.config.label})")
    fixes = "; ".join(changes) or "more device memory and more host memory together"
    lines.append(f"By the estimate, any one of these would fit: {fixes}.")
    return "\n".join(lines)


def _fitting(job: Job, facts: Facts, doubt: float, length_share: float = 1) -> Config | None:
    """The plainest config that fits, at the smallest micro-batch."""
    space, limit, host_limit = (
        Space(job, facts.model),
        limit_gib(job, facts.machine),
        host_limit_gib(job, facts.machine),
    )
    micro_batch = min(space.accumulations, default=0)
    shapes = [(family, shape) for family in space.families for shape in space.shapes(family)]
    for family, shape in sorted(shapes, key=lambda item: list(item[1].values())[::-1]):
        if shape["micro_batch"] == micro_batch:
            divided = space.placements(family, shape, unpinned=True) if shape["offload_optimizer"] else []
            for config in (space.make(family, shape, lean=True), *divided):
                found = estimate(config, job, facts, length_share)
                if found.peak_if(doubt) <= limit and found.host_memory_gib <= host_limit:
                    return config
    return None


def _changes(job: Job, facts: Facts, doubt: float) -> Iterator[str]:
    if config := _fitting(job.changed("search", space=Listed(), engines=("deepspeed", "fsdp")), facts, doubt):
        yield f"a wider search.space or search.engines, allowing {config.label}"

    with_drive = job.changed("hardware", nvme_path="/")
    if not job.hardware.nvme_path and (config := _fitting(with_drive, facts, doubt)) and config.on_nvme:
        room_gib = estimate(config, with_drive, facts).nvme_gib + 0.05
        yield f"a hardware.nvme_path with {room_gib:.1f} GiB free ({config.label})"

    share = 0.5
    while job.training.seq_len * share >= _MIN_SEQ_LEN:
        if config := _fitting(job, facts, doubt, share):
            yield f"training.seq_len {int(job.training.seq_len * share)} ({config.label})"
            break
        share /= 2

    larger = job
    while larger.hardware.ranks * 2 <= _MAX_RANKS:
        hardware = larger.hardware
        grown = "devices_per_node" if hardware.devices_per_node <= 4 and hardware.nodes == 1 else "nodes"
        larger = larger.changed("hardware", **{grown: getattr(hardware, grown) * 2})
        unit = larger.hardware.ranks * min(job.search.space.micro_batch or (1,))
        low, high = job.training.batch_bounds
        batch = -(-low // unit) * unit
        larger = larger.changed("training", global_batch=batch)
        if config := _fitting(larger, facts, doubt):
            note = f", at a global batch of {batch}" if batch > high else ""
            yield f"{larger.hardware.ranks} devices{note} ({config.label})"
            break
