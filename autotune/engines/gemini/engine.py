"""Colossal-AI's Gemini: its knobs, and the arguments of its GeminiPlugin."""

from typing import Any

from autotune.engines.base import Choices, Engine, Knobs, Offload
from autotune.engines.footprint import Footprint
from autotune.engines.gemini.memory import MEBI, Chunks, gemini_footprint, offloaded_share
from autotune.facts import Architecture, ModelFacts
from autotune.knobs import HOST_KNOBS, Config
from autotune.spec.job import Job

_STATIC = ("shard_param_frac", "offload_optim_frac", "offload_param_frac")
_AUTO = ("warmup_non_model_data_ratio", "gpu_margin_mem_ratio")
_ARGUMENTS = ("placement_policy", *_STATIC, *_AUTO, "max_prefetch", "pin_memory")
DEFAULT_KNOBS: Knobs = dict(zip(_ARGUMENTS, ("static", 1.0, 0.0, 0.0, 0.8, 0.0, 0, True), strict=True))
"""The plugin's own."""


def offload_of(knobs: Knobs) -> Offload:
    """Gemini offloads parameters only where all else is sharded and offloaded, and may under `auto`."""
    if knobs["placement_policy"] == "auto":
        return True, True
    everything = knobs["shard_param_frac"] == knobs["offload_optim_frac"] == 1
    return bool(knobs["offload_optim_frac"]), everything and bool(knobs["offload_param_frac"])


def acting_only(knobs: Knobs) -> Knobs:
    idle = _STATIC if knobs["placement_policy"] == "auto" else _AUTO
    return {knob: value for knob, value in knobs.items() if knob not in idle}


class Gemini(Engine):
    file_name = "colossalai_config.json"
    stages = (3,)
    leaner_when_larger = (*_STATIC, "placement_policy")
    has_trainer = False

    def offloads(self, stage: int) -> tuple[Offload, ...]:
        return (False, False), (True, False), (True, True)

    def acting_knobs(self, stage: int, *, offload: bool, accumulates: bool) -> tuple[str, ...]:
        return (*_ARGUMENTS, *(HOST_KNOBS if offload else ()))

    def choices(self, stage: int, job: Job, model: ModelFacts) -> Choices:
        chunks = Chunks.of(model)
        counts = {round(chunks.count * tenths / 10) for tenths in range(1, 10)} - {0, chunks.count}
        # On one rank a shard is the whole chunk, and releasing it only copies it.
        half_kept = (round(1 - chunks.fraction(chunks.count // 2 or 1), 6),) if job.hardware.ranks > 1 else ()
        return {
            "placement_policy": ("static", "auto"),
            "shard_param_frac": (0.0, *half_kept, 1.0),
            "offload_optim_frac": (1.0, *map(chunks.fraction, sorted(counts, reverse=True)), 0.0),
            # Below 1 it still builds the model on the host, and spares the device the peak of doing that.
            "offload_param_frac": (0.5, 1.0, 0.0),
            "warmup_non_model_data_ratio": (0.8, 0.6),
            "gpu_margin_mem_ratio": (0.6, 0.9, 0.0),
            "max_prefetch": (1, 2, 0),
            "pin_memory": (True, False),
        }

    def narrowed(self, choices: Choices, offload: Offload) -> Choices:
        optimizer, parameters = offload
        allowed = {
            "shard_param_frac": lambda value: value == 1 or not parameters,
            "offload_optim_frac": lambda value: value == 1 if parameters else bool(value) == optimizer,
            "offload_param_frac": lambda value: bool(value) == parameters,
        }
        static = {knob: tuple(filter(allowed[knob], choices[knob])) for knob in _STATIC if knob in choices}
        possible = {"static": all(static.values()), "auto": parameters and all(static.values())}
        policies = tuple(each for each in choices.get("placement_policy", possible) if possible[each])
        return choices | static | {"placement_policy": policies}

    def settled(self, knobs: Knobs, job: Job, model: ModelFacts) -> Knobs:
        if knobs["grad_accum"] > 1:
            # Gemini would move master weights to the device, and leave their accumulated gradients on the host.
            knobs = knobs | {"gpu_margin_mem_ratio": 0.0}
        return acting_only(knobs)

    def placements(self, choices: Choices) -> list[Knobs]:
        shares = [{"offload_optim_frac": fraction} for fraction in choices["offload_optim_frac"]]
        return [*shares, *({"placement_policy": policy} for policy in choices["placement_policy"])]

    def host_share(self, config: Config, job: Job, model: ModelFacts) -> float:
        return offloaded_share(config, Chunks.of(model))

    def file(self, config: Config, job: Job, model: Architecture) -> dict[str, Any]:
        knobs = config.knobs
        file = {
            **{knob: knobs[knob] for knob in _ARGUMENTS if knob in knobs},
            # It turns pinning on by itself.
            "enable_async_reduce": bool(config.pin_memory),
            "enable_gradient_accumulation": config.grad_accum > 1,
            "precision": job.precision,
            "master_weights": True,
            "max_norm": job.training.gradient_clipping,
        }
        if isinstance(model, ModelFacts):
            file |= {"min_chunk_size_m": Chunks.of(model).elements / MEBI, "search_range_m": 0}
        return file

    def trainer_arguments(self, config: Config, job: Job) -> dict[str, Any]:
        return {}

    def number_types(self, config: Config, job: Job) -> dict[str, str]:
        return {"accumulation": job.precision, "reduction": job.precision}

    def footprint(self, config: Config, job: Job, model: ModelFacts) -> Footprint:
        return gemini_footprint(config, job, model)
