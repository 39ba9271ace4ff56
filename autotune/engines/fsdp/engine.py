"""PyTorch DDP and FSDP2: their knobs, and the fsdp_config.json that Trainer reads."""

from typing import Any

from autotune.engines.base import Choices, Engine, Offload, hybrid
from autotune.engines.footprint import Footprint
from autotune.engines.fsdp.memory import ddp_footprint, fsdp_footprint, mesh_shape
from autotune.facts import Architecture, ModelFacts
from autotune.knobs import HOST_KNOBS, Config
from autotune.spec.job import Job

_ELEMENTS_PER_MIB = 2**20 // 4


def bucket_cap_mb(config: Config) -> int:
    """DDP takes its bucket in whole MiB of fp32 gradients."""
    return max(round((config.reduce_bucket_size or 0) / _ELEMENTS_PER_MIB), 1)


class Fsdp(Engine):
    file_name = "fsdp_config.json"
    stages = (0, 2, 3)
    torch_only_knobs = ("prefetch_blocks", "reshard_after_backward")
    leaner_when_larger = ("shard_group_size", "sync_each_micro_batch", "reshard_after_backward")
    casts_buffers = False

    def offloads(self, stage: int) -> tuple[Offload, ...]:
        return ((False, False), (True, True)) if stage else ((False, False),)

    def acting_knobs(self, stage: int, *, offload: bool, accumulates: bool) -> tuple[str, ...]:
        if stage == 0:
            return ("reduce_bucket_size",)
        between_micro_batches = ("sync_each_micro_batch", "reshard_after_backward") if accumulates else ()
        return ("prefetch_blocks", "shard_group_size", *between_micro_batches, *(HOST_KNOBS if offload else ()))

    def choices(self, stage: int, job: Job, model: ModelFacts) -> Choices:
        whole_model = -(-model.trainable_parameters // _ELEMENTS_PER_MIB)
        return {
            "reduce_bucket_size": tuple({min(mib, whole_model) * _ELEMENTS_PER_MIB: 0 for mib in (100, 400, 25)}),
            "prefetch_blocks": (1, 2, 0),
            "shard_group_size": (job.hardware.devices_per_node, job.hardware.ranks) if hybrid(job) else (),
            "sync_each_micro_batch": (False, True),
            "reshard_after_backward": (False, True),
        }

    def file(self, config: Config, job: Job, model: Architecture) -> dict[str, Any]:
        if config.stage == 0:
            # DDP is Trainer's default and has no file of its own; the launch arguments hold its settings.
            return {}
        wrap = {"auto_wrap_policy": "TRANSFORMER_BASED_WRAP", "transformer_layer_cls_to_wrap": [*model.block_classes]}
        return {
            "version": 2,
            "reshard_after_forward": config.stage == 3,
            "cpu_offload": config.offload_param,
            **(wrap if model.block_classes else {"auto_wrap_policy": "NO_WRAP"}),
        }

    def trainer_arguments(self, config: Config, job: Job) -> dict[str, Any]:
        if config.stage == 0:
            return {"ddp_bucket_cap_mb": bucket_cap_mb(config), "ddp_find_unused_parameters": False}
        arguments: dict[str, Any] = {"fsdp": True, "fsdp_config": self.file_name}
        if config.sync_each_micro_batch:
            arguments["accelerator_config"] = {"gradient_accumulation_kwargs": {"sync_each_batch": True}}
        return arguments

    def environment(self, config: Config, job: Job) -> dict[str, str]:
        replicas, group = mesh_shape(config, job)
        if replicas == 1:
            return {}
        return {
            "ACCELERATE_USE_PARALLELISM_CONFIG": "true",
            "PARALLELISM_CONFIG_DP_REPLICATE_SIZE": str(replicas),
            "PARALLELISM_CONFIG_DP_SHARD_SIZE": str(group),
        }

    def calls(self, config: Config) -> tuple[str, ...]:
        calls = []
        if ahead := config.prefetch_blocks:
            each = "for i, block in enumerate(blocks): block.set_modules_to"
            calls.append(f"{each}_forward_prefetch(blocks[i + 1 : i + 1 + {ahead}])")
            calls.append(f"{each}_backward_prefetch(blocks[max(i - {ahead}, 0) : i][::-1])")
        if config.reshard_after_backward is False:
            calls.append("model.set_reshard_after_backward(is_last_micro_batch)  # before each forward")
        return tuple(calls)

    def number_types(self, config: Config, job: Job) -> dict[str, str]:
        if config.stage == 0:
            return {"accumulation": "fp32", "reduction": "fp32"}
        unsynced = config.sync_each_micro_batch is False
        return {"accumulation": job.precision if unsynced else "fp32", "reduction": job.precision}

    def uses_autocast(self, config: Config) -> bool:
        return config.stage == 0

    def footprint(self, config: Config, job: Job, model: ModelFacts) -> Footprint:
        return fsdp_footprint(config, job, model) if config.stage else ddp_footprint(config, job, model)
