"""Spells a config for a script with no Trainer of Hugging Face's: a loop on accelerate, or a Lightning script."""

from typing import Any

from autotune.configs.paths import Data
from autotune.engines.registry import ENGINES
from autotune.knobs import Config
from autotune.spec.job import Job


def on_cpu(config: Config, job: Job) -> dict[str, str]:
    """Without this variable, CPU ranks would each train alone. With it, accelerate would start no other engine."""
    plain = config.stage == ENGINES[config.engine].default_stage
    return {"ACCELERATE_USE_CPU": "true"} if plain and job.hardware.device == "cpu" else {}


def loop_environment(config: Config, job: Job, engine_file: Data, path: str) -> dict[str, str]:
    """Return the variables that `accelerate launch` would set from the download. `path` holds the engine's file."""
    return {
        "ACCELERATE_MIXED_PRECISION": "no" if job.precision == "fp32" else job.precision,
        **({"ACCELERATE_DYNAMO_BACKEND": "INDUCTOR"} if config.compile else {}),
        **on_cpu(config, job),
        **ENGINES[config.engine].accelerate_environment(config, engine_file, path),
    }


def lightning_arguments(config: Config, job: Job) -> dict[str, Any]:
    hardware = job.hardware
    return {
        "accelerator": hardware.device,
        "devices": hardware.devices_per_node,
        "num_nodes": hardware.nodes,
        "strategy": "ddp" if hardware.ranks > 1 else "auto",
        "accumulate_grad_batches": config.grad_accum,
    }
