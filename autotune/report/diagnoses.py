"""Known causes of slow training, each told from a trial's own measurements."""

import statistics
from collections.abc import Callable, Iterator

from autotune.cost.cards import find_card
from autotune.cost.offload import host_elements, threads_of, updates_unfused
from autotune.links import Links, Span
from autotune.report.communication import size_text
from autotune.search.candidates import Candidates
from autotune.trial import Trial

# Shares of a step, from which something is worth a word.
_BOUND, _NOTABLE = 0.25, 0.1
_STARVED = 0.3
# A link this far below its kind's speed is faulty or wrongly routed.
_SLOW_LINK = 0.25


def _step_s(trial: Trial) -> float:
    return statistics.median(trial.step_s)


def _gathered_bytes(trial: Trial) -> int:
    return sum(each.bytes for each in trial.collectives if each.kind == "all_gather")


def _overflow(trial: Trial, candidates: Candidates) -> Iterator[str]:
    if not (trial.skipped_steps and trial.step_s):
        return
    told = f"fp16 overflow skipped {trial.skipped_steps} step{'s' * (trial.skipped_steps > 1)}, and none was timed."
    if trial.skipped_step_s and trial.skipped_step_s < (1 - _NOTABLE) * _step_s(trial):
        told += (
            f" A skipped step leaves out the optimizer, and took {trial.skipped_step_s:.3g} s against "
            f"{_step_s(trial):.3g} s; so training seems to slow down once the loss scale has settled."
        )
    yield told


def _retries(trial: Trial, candidates: Candidates) -> Iterator[str]:
    if trial.allocator_retries and trial.peak_memory_gib:
        times = "once" if trial.allocator_retries == 1 else f"{trial.allocator_retries} times"
        when = "while it warmed up, and not in a timed step" if trial.step_s else "and stalled the device each time"
        yield f"memory is short. The allocator had to free its cache {times}, {when}."


def _host_optimizer(trial: Trial, candidates: Candidates) -> Iterator[str]:
    config, job, facts = trial.config, candidates.job, candidates.facts
    if not (config.offload_optimizer and trial.split and trial.split.optimizer_s >= _BOUND * _step_s(trial)):
        return
    seconds, threads = trial.split.optimizer_s, threads_of(config, job, facts)
    millions = host_elements(config, job, facts) / 1e6
    told = (
        f"the optimizer on the CPU bounds the step. It takes {seconds:.3g} s of {_step_s(trial):.3g} s, to update "
        f"{millions:,.{0 if millions >= 10 else 2}f} million parameters a rank on {threads} thread{'s' * (threads > 1)}"
    )
    told += ", and to swap their state with the drive." if config.nvme_optimizer else "."
    if job.precision == "fp16" and not trial.skipped_steps:
        told += f" A step that overflow skips leaves that out, and would seem to take {_step_s(trial) - seconds:.3g} s."
    if threads == 1 < (cores := facts.machine.threads(job.hardware.devices_per_node)):
        told += f" Each rank has {cores} cores, but launchers give it one thread unless OMP_NUM_THREADS is set."
    elif updates_unfused(config, job):
        told += " Colossal-AI's fast CPU kernel takes only fp16."
    yield told


def _frozen_weights(trial: Trial, candidates: Candidates) -> Iterator[str]:
    model, gathered = candidates.facts.model, _gathered_bytes(trial)
    frozen = model.parameters - model.trainable_parameters
    if frozen > model.trainable_parameters and gathered > frozen * candidates.job.compute_bytes / 2:
        yield (
            f"frozen weights are gathered on every step: {size_text(gathered)}, though only "
            f"{model.trainable_parameters / model.parameters:.2%} of the model trains. "
            "ZeRO-1, ZeRO-2 and DDP never send them."
        )


def _fsdp_gathers(trial: Trial, candidates: Candidates) -> Iterator[str]:
    config, weights = trial.config, candidates.facts.model.parameters * candidates.job.compute_bytes
    copies = _gathered_bytes(trial) / weights
    repeated = config.engine == "fsdp" and config.grad_accum > 1 and copies > 0.75 * config.grad_accum
    if repeated and (trial.exposed_s or 0) >= _NOTABLE * _step_s(trial):
        yield (
            f"FSDP gathers the weights again for each of its {config.grad_accum} micro-batches: "
            f"{size_text(_gathered_bytes(trial))} a step, or {copies:.1f} times the model. Accumulation saves it "
            "no gathering, while DDP sends only the gradients, once a step."
        )


def _starved(trial: Trial, candidates: Candidates) -> Iterator[str]:
    if (trial.core_wait or 0) >= _STARVED:
        cores, ranks = candidates.facts.machine.cores, 1 if trial.emulated else candidates.job.hardware.devices_per_node
        yield (
            f"the ranks are starved of cores. One waited for a core for {trial.core_wait:.0%} of the timed steps, with "
            f"{cores} core{'s' * (cores > 1)} for {ranks} rank{'s' * (ranks > 1)}. Ask the launcher for more "
            "(srun --cpus-per-task, docker --cpus), or stop what else runs on them."
        )


_CAUSES: tuple[Callable[[Trial, Candidates], Iterator[str]], ...] = (
    _overflow,
    _retries,
    _host_optimizer,
    _frozen_weights,
    _fsdp_gathers,
    _starved,
)


def _slow_links(candidates: Candidates) -> Iterator[str]:
    links, machine = candidates.links, candidates.facts.machine
    # Ranks that share a card talk through the host.
    if not (links and links.profile) or (machine.ranks_per_device > 1 and candidates.facts.links):
        return
    card = find_card(links.profile.name) if links.profile.device == "cuda" else None
    within = Span(links.devices_per_node, 1)
    if card and (found := _measured(links, within)) and found < _SLOW_LINK * card.link_gb_per_s:
        yield (
            f"The link within a node was measured at {found:.3g} GB/s, where {links.profile.name} cards reach about "
            f"{card.link_gb_per_s:g}. Look at `nvidia-smi topo -m`, and for NCCL_P2P_DISABLE."
        )
    # A profile from a file may be of other adapters than this worker's.
    rated = machine.adapter_gb_per_s if candidates.facts.links and links.nodes > 1 else None
    if rated and (found := _measured(links, links.world)) and found < _SLOW_LINK * rated:
        yield (
            f"The link between nodes was measured at {found:.3g} GB/s, where the adapters are rated at {rated:.3g}. "
            "NCCL_DEBUG=INFO shows whether NCCL has fallen back on sockets, or taken a slow interface."
        )


def _measured(links: Links, span: Span) -> float | None:
    return links.gb_per_s(span) if span.ranks > 1 and links.is_measured(span) else None


def diagnoses(best: Trial | None, baseline: Trial | None, candidates: Candidates) -> Iterator[str]:
    subjects = {"your config": baseline, "the recommendation": None if best == baseline else best}
    for subject, trial in subjects.items():
        if trial:
            yield from (f"In {subject}, {finding}" for cause in _CAUSES for finding in cause(trial, candidates))
    yield from _slow_links(candidates)
