"""Says where a config's time goes: to the network, or to overhead on the host."""

import statistics
from collections.abc import Iterator

from autotune.cost.speed import forecast
from autotune.search.candidates import Candidates
from autotune.trial import Trial

# Shares of a step, from which something counts as its limit.
_BOUND, _MINOR = 0.25, 0.1


def size_text(size: int) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:.3g} MB"


def _traffic(trial: Trial) -> str:
    """Its largest kinds of collective."""
    total_s = sum(each.link_s for each in trial.collectives)
    return " and ".join(
        f"{size_text(each.bytes)} in {each.count:,} {each.kind.replace('_', '-')}{'s' * (each.count > 1)}"
        + f" among {each.ranks} ranks" * (len({other.ranks for other in trial.collectives}) > 1)
        for each in trial.collectives[:2]
        if each.link_s >= _MINOR * total_s
    )


def network_cost(trial: Trial, candidates: Candidates) -> Iterator[str]:
    if not (trial.collectives and candidates.links):
        return
    share = (trial.exposed_s or 0) / statistics.median(trial.step_s)
    link_s = sum(each.link_s for each in trial.collectives)
    yield f"Each step moves {_traffic(trial)}, which takes {_ms(link_s)} at {candidates.links.summary}."
    if sum(each.link_s for each in trial.collectives if each.nodes > 1) >= link_s / 2 > 0:
        yield _between_nodes(trial, candidates)
    if share >= _BOUND:
        slow_link = link_s >= (trial.exposed_s or 0) / 2
        cause = "The network is a limit" if slow_link else "The link is fast enough, but ranks wait for one another"
        yield f"{cause}: with free communication the step is {share:.0%} shorter."
        return
    yield f"The network is not the limit: with free communication the step is {share:.0%} shorter."
    if forecast(trial.config, candidates.job, candidates.facts).shares["host"] >= 2 * _BOUND:
        yield "By the speed model, the device waits for the host to launch kernels and run the engine's hooks."


def _between_nodes(trial: Trial, candidates: Candidates) -> str:
    job, weights = candidates.job, candidates.facts.model.parameters * candidates.job.compute_bytes
    gathered = sum(each.bytes for each in trial.collectives if each.nodes > 1 and each.kind == "all_gather") / weights
    if gathered > _MINOR:
        return f"Most of that is between nodes, where it gathers the weights {gathered:.1f} times a step."
    told = "Most of that is between nodes, where it sends only gradients"
    if trial.config.shard_group_size != job.hardware.devices_per_node:
        return f"{told}."
    return (
        f"{told}, as DDP does: it shards within a node only, so no weights cross the slower link. "
        f"Each of a node's {job.hardware.devices_per_node} ranks sends its own part, and they share that link."
    )


def where_it_loses(best: Trial, other: Trial) -> str:
    """The end of a sentence about the other: its longer step, split into the network and the rest."""
    if not (best.split and other.split):
        return ""
    # Within a global batch range the two may take different numbers of samples in a step.
    scale = best.config.micro_batch * best.config.grad_accum / (other.config.micro_batch * other.config.grad_accum)
    extra = {name: seconds * scale - getattr(best.split, name) for name, seconds in other.split}
    comparable = best.collectives and other.collectives and best.emulated == other.emulated
    network_s = (other.exposed_s or 0) * scale - (best.exposed_s or 0) if comparable else 0
    rest_s = sum(extra.values()) - network_s
    least_s = _MINOR * abs(network_s + rest_s)
    if network_s <= least_s:
        phase = max(extra, key=lambda name: extra[name])
        causes = _other_work(best, other, phase)
        return f"; its {phase.removesuffix('_s')} takes {_ms(extra[phase])} longer a step{causes}"
    words = f"; a step waits {_ms(network_s)} longer for the network ({_traffic(other)})"
    if rest_s > least_s:
        words += f", and takes {_ms(rest_s)} longer even with free communication{_other_work(best, other)}"
    return words


def _ms(seconds: float) -> str:
    return f"{seconds * 1000:,.0f} ms"


def _other_work(best: Trial, other: Trial, phase: str | None = None) -> str:
    """The ways in which it does more than the best, the network aside: in this phase of a step, or in any."""
    ours, theirs = best.config, other.config
    hooked = [config.family == ("deepspeed", 3) and not config.leaf_blocks for config in (ours, theirs)]
    passes = {
        "ZeRO-3's hooks on the host, around every layer": hooked == [False, True],
        "the host's work to gather each block": not hooked[1] and theirs.stage == 3 > ours.stage,
        "recomputing activations": theirs.activation_checkpointing > ours.activation_checkpointing,
        "sending gradients to the host": theirs.offload_optimizer > ours.offload_optimizer,
        "fetching weights from the host": theirs.offload_param > ours.offload_param,
        "reading weights from the drive": theirs.nvme_param and not ours.nvme_param,
        "more, smaller micro-batches": theirs.micro_batch < ours.micro_batch,
    }
    update = {
        "the update on the CPU": theirs.offload_optimizer > ours.offload_optimizer,
        "more of the update on the CPU": theirs.offload_optimizer and theirs.partly_offloaded < ours.partly_offloaded,
        "swapping with the drive": theirs.on_nvme > ours.on_nvme,
    }
    causes = update if phase == "optimizer_s" else passes if phase else passes | update
    named = [cause for cause, holds in causes.items() if holds]
    return f" ({'; '.join(named)})" if named else ""
