"""A rough model of step time. It only orders candidates, and measurements correct each of its parts."""

from dataclasses import dataclass

from autotune.cost.cards import rates
from autotune.cost.network import links_for, network_s
from autotune.cost.offload import host_elements, offload_s
from autotune.engines.registry import ENGINES
from autotune.facts import Facts, ModelFacts
from autotune.knobs import Config
from autotune.spec import Job

_MATMUL_EFFICIENCY = 0.6
_MEMORY_EFFICIENCY = 0.52
_LAUNCH_S = 25e-6
_KERNEL_TAIL_S = 3e-6
# Work that overlaps takes a little longer than its longest part: a norm of this order. One core overlaps nothing.
_OVERLAP = {"cuda": 3, "cpu": 1}


@dataclass(frozen=True)
class Forecast:
    samples_per_s: float
    ceiling: float
    """Samples a second if nothing but the device's forward and backward took time."""
    shares: dict[str, float]
    """How much of the step each kind of work accounts for. They add up to 1."""


def forecast(config: Config, job: Job, facts: Facts) -> Forecast:
    model, card, ranks = facts.model, rates(facts.machine), job.hardware.ranks
    engine = ENGINES[config.engine]
    autocast, trace = engine.uses_autocast(config), engine.trace(config, model)
    memory_rate = card.memory_gb_per_s * 1e9 * _MEMORY_EFFICIENCY
    flop_rate = (card.fp32_tflops if job.precision == "fp32" else card.half_tflops) * 1e12 * _MATMUL_EFFICIENCY
    samples = config.micro_batch * (job.training.typical_seq_len or job.training.seq_len) / job.training.seq_len
    shard = model.trainable_parameters / ((config.shard_group_size or ranks) if config.stage else 1)

    sample_s = trace.sample_flops / flop_rate + trace.sample_traffic_bytes / memory_rate
    # Each micro-step reads the weights, then writes and accumulates their gradients.
    fixed_s = (4 * model.parameters + (24 if autocast else 12) * model.trainable_parameters) / memory_rate
    overlapped, exposed = network_s(config, job, model, links_for(job, facts))
    together = {
        "device": samples * sample_s + fixed_s + trace.operations * _KERNEL_TAIL_S,
        "host": trace.operations * _LAUNCH_S * (1 + 0.4 * config.activation_checkpointing) + _hooks_s(config, model),
        "network": overlapped,
    }
    order = _OVERLAP[facts.machine.device]
    micro_s = sum(part**order for part in together.values()) ** (1 / order)
    parts = {name: config.grad_accum * micro_s * (part / micro_s) ** order for name, part in together.items()}
    parts["network"] += exposed
    if config.offload_optimizer:
        parts["offload"] = offload_s(config, job, facts)
        shard -= host_elements(config, job, facts)
    parts["optimizer"] = (60 if config.engine == "deepspeed" else 40) * shard / memory_rate
    if config.engine == "deepspeed":
        # It checks and norms each gradient by itself.
        tensors = sum(group.count for group in model.tensors if group.trainable)
        parts["optimizer"] += tensors * (80e-6 if config.stage else 160e-6)
    step_s = sum(parts.values())
    batch = config.micro_batch * config.grad_accum * ranks
    return Forecast(
        batch / step_s,
        batch / (config.grad_accum * together["device"]),
        {name: part / step_s for name, part in parts.items()},
    )


def _hooks_s(config: Config, model: ModelFacts) -> float:
    """Python that the engine runs around modules and parameters in one micro-step."""
    tensors = sum(group.count for group in model.tensors)
    trainable = sum(group.count for group in model.tensors if group.trainable)
    if config.engine == "fsdp":
        return model.blocks * 1e-3 + tensors * 40e-6 if config.stage else 0
    if config.engine == "colossalai":
        # Its hooks are around each operation that takes a trainable weight.
        return trainable * (0.4e-3 + 0.15e-3 * config.activation_checkpointing)
    if config.stage < 3:
        return trainable * (0, 30e-6, 60e-6)[config.stage]
    loose = sum(group.count for group in model.tensors if group.elements > (config.param_persistence_threshold or 0))
    hooked = model.blocks + 5 if config.leaf_blocks else model.modules
    passes = 1.4 if config.activation_checkpointing else 1
    return passes * (hooked * 0.45e-3 + loose * 0.25e-3) + trainable * 0.2e-3
