"""The network's part in the rough model of step time."""

from autotune.cost.cards import rates
from autotune.engines.fsdp.memory import mesh_shape
from autotune.engines.gemini.memory import Chunks, kept_share
from autotune.facts import Facts, ModelFacts
from autotune.knobs import Config
from autotune.links import Links, Span
from autotune.spec import Job

_COLLECTIVE_S = 60e-6
_BETWEEN_NODES_GB_PER_S = 12


def links_for(job: Job, facts: Facts) -> Links | None:
    """The job's own if it is emulated; else as the probe measured them; else what is typical for the card."""
    hardware = job.hardware
    if hardware.ranks == 1 or hardware.emulated:
        return hardware.emulated_links
    shape = {"nodes": hardware.nodes, "devices_per_node": hardware.devices_per_node}
    if facts.links:
        return Links(**shape, profile=facts.links)
    within = rates(facts.machine).link_gb_per_s
    return Links(**shape, intra_node_gb_per_s=within, inter_node_gb_per_s=_BETWEEN_NODES_GB_PER_S)


def _element_s(job: Job, links: Links | None, span: Span) -> float:
    """To gather or scatter one element, in a message too large for latency to matter."""
    large = 10**10
    return links.seconds("all_gather", large * job.compute_bytes, span) / large if links else 0


def network_s(config: Config, job: Job, model: ModelFacts, links: Links | None) -> tuple[float, float]:
    """(what overlaps each micro-step, what is exposed in each optimizer step)"""
    accum, world = config.grad_accum, Span(job.hardware.ranks, job.hardware.nodes)
    group = config.shard_group_size or config.hpz_partition_size or world.ranks
    element_s = _element_s(job, links, world)
    nearby_s = _element_s(job, links, links.neighbours(group)) if links and group > 1 else element_s
    scatter = model.trainable_parameters * element_s
    bucket = config.reduce_bucket_size or model.block_parameters or model.parameters
    latency = _COLLECTIVE_S * model.trainable_parameters / bucket
    # The last bucket starts only when backward has ended.
    tail = min(bucket / model.trainable_parameters, 1)
    if config.engine == "fsdp":
        if config.stage == 0:
            reduce = 2 * scatter * 4 / job.compute_bytes + latency
            return reduce / accum, reduce * tail
        replicas, _ = mesh_shape(config, job)
        across_s = _element_s(job, links, Span(replicas, min(replicas, world.nodes)))
        reduce = model.trainable_parameters * (nearby_s + 2 * across_s / group)
        reduces = 1 / accum if config.sync_each_micro_batch is False else 1
        gathers = config.stage - 1 - (config.reshard_after_backward is False) * (1 - 1 / accum)
        return model.parameters * nearby_s * gathers + reduce * reduces, reduce * tail
    if config.engine == "colossalai":
        gathers = scatter * (2 - kept_share(config, Chunks.of(model)))
        overlapped = gathers * bool(config.max_prefetch) + scatter * bool(config.pin_memory)
        return overlapped, accum * (gathers + scatter - overlapped + scatter * tail)
    if config.stage == 0:
        return 0, 2 * scatter
    if config.stage == 3:
        kept = min(config.kept_for_reuse / model.parameters, 1)
        ahead = min(config.prefetch_bucket_size or 0, config.max_live_parameters or 0)
        hidden = ahead / (ahead + (model.block_parameters or model.parameters) / 2)
        # With hpZ, only a step's first gather crosses the whole cluster.
        gathers = model.parameters * (nearby_s * (2 - kept) + (element_s - nearby_s) / accum)
        reduce = scatter + latency
        overlapped = (gathers * hidden + reduce) if config.overlap_comm else 0
        return overlapped, accum * (gathers + reduce - overlapped + reduce * tail)
    reduce = 2 * scatter + latency
    if config.overlap_comm:
        return reduce, scatter + accum * reduce * tail
    return 0, scatter + reduce * (accum if config.stage == 2 else 1)
