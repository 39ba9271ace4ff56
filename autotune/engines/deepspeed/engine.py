"""DeepSpeed ZeRO: its knobs and its ds_config.json."""

from typing import Any

from autotune.engines.base import Choices, Engine, Knobs, Offload, hybrid, sizes
from autotune.engines.deepspeed.memory import zero_footprint
from autotune.engines.deepspeed.offload import SubGroups, offload_blocks, sub_groups
from autotune.engines.footprint import Footprint
from autotune.facts import Architecture, ModelFacts
from autotune.knobs import HOST_KNOBS, Config
from autotune.spec.job import Job

_ZERO_KEYS = {
    "reduce_bucket_size": "reduce_bucket_size",
    "overlap_comm": "overlap_comm",
    "allgather_bucket_size": "allgather_bucket_size",
    "prefetch_bucket_size": "stage3_prefetch_bucket_size",
    "param_persistence_threshold": "stage3_param_persistence_threshold",
    "max_live_parameters": "stage3_max_live_parameters",
    "max_reuse_distance": "stage3_max_reuse_distance",
    "hpz_partition_size": "zero_hpz_partition_size",
    "sub_group_size": "sub_group_size",
}
_BUCKET_KNOBS = ("reduce_bucket_size", "overlap_comm", "allgather_bucket_size")
_GATHER_KNOBS = (
    "prefetch_bucket_size",
    "param_persistence_threshold",
    "max_live_parameters",
    "max_reuse_distance",
    "leaf_blocks",
    "hpz_partition_size",
)
_PLACEMENT_KNOBS = ("sub_group_size", "offload_ratio", "nvme_optimizer", "nvme_param")


class DeepSpeed(Engine):
    file_name = "ds_config.json"
    stages = (0, 1, 2, 3)
    leaner_when_larger = ("offload_ratio",)

    def offloads(self, stage: int) -> tuple[Offload, ...]:
        return ((False, False), (True, False), (True, True))[: (1, 2, 2, 3)[stage]]

    def acting_knobs(self, stage: int, *, offload: bool, accumulates: bool) -> tuple[str, ...]:
        on_host = ("pin_memory", *HOST_KNOBS) if offload else ()
        if stage < 3:
            return (*_BUCKET_KNOBS, *on_host) if stage else ()
        return (*_BUCKET_KNOBS, *_GATHER_KNOBS, *(_PLACEMENT_KNOBS if offload else ()), *on_host)

    def choices(self, stage: int, job: Job, model: ModelFacts) -> Choices:
        total, trainable = model.parameters, model.trainable_parameters
        block = model.block_parameters or total
        largest = max(group.elements for group in model.tensors)
        bucket, cuda = min(max(2 * block, 5e7), 4e8), job.hardware.device == "cuda"
        return {
            "reduce_bucket_size": sizes(bucket, max(4 * bucket, 5e8), bucket / 5, most=trainable),
            # With one rank there is nothing to overlap, and the second buffer costs memory.
            "overlap_comm": (True, False) if job.hardware.ranks > 1 else (False, True),
            "allgather_bucket_size": (),
            "prefetch_bucket_size": sizes(2 * block, 8 * block, block / 4, most=total),
            "param_persistence_threshold": sizes(1e5, largest, 1e7, 1e4, most=largest),
            "max_live_parameters": sizes(max(1e9, 4 * block), total, 2 * block, most=total),
            "max_reuse_distance": sizes(1e9, 2 * total, 0, most=2 * total),
            "leaf_blocks": (True, False) if model.blocks else (False,),
            "hpz_partition_size": (job.hardware.devices_per_node, 1) if hybrid(job) else (),
            # A ratio needs many sub-groups to divide.
            "sub_group_size": sizes(1e9, 1e8, min(trainable / job.hardware.ranks / 20 + 1, 1e8), most=trainable),
            "offload_ratio": tuple(tenths / 10 for tenths in range(10, 0, -1)) if cuda else (),
            "nvme_optimizer": (False, True) if job.hardware.nvme_path else (),
            "nvme_param": (False, True) if job.hardware.nvme_path else (),
            "pin_memory": (True, False) if cuda else (),
        }

    def narrowed(self, choices: Choices, offload: Offload) -> Choices:
        return {knob: values for knob, values in choices.items() if offload[1] or knob != "nvme_param"}

    def settled(self, knobs: Knobs, job: Job, model: ModelFacts) -> Knobs:
        if knobs.get("nvme_optimizer"):
            return {knob: value for knob, value in knobs.items() if knob != "offload_ratio"}
        if knobs.get("offload_ratio", 1) < 1 and not job.search.space.offload_ratio:
            groups = SubGroups.of(knobs["sub_group_size"], knobs["offload_ratio"], job, model)
            return knobs if groups.on_device else knobs | {"offload_ratio": 1.0}
        return knobs

    def placements(self, choices: Choices) -> list[Knobs]:
        found: list[Knobs] = [{"offload_ratio": ratio} for ratio in choices.get("offload_ratio", ()) if ratio < 1]
        if "nvme_optimizer" in choices:
            found += [{"nvme_optimizer": True}, {"nvme_optimizer": True, "nvme_param": True}]
        return [each | {"sub_group_size": min(choices["sub_group_size"])} for each in found]

    def host_share(self, config: Config, job: Job, model: ModelFacts) -> float:
        groups = sub_groups(config, job, model)
        return config.offload_optimizer * groups.offloaded / groups.shard

    def forced(self, job: Job, *, checkpointing: bool) -> Choices:
        # A leaf's hook fires too early when its input needs no gradient. Checkpointing makes it need one.
        return {"leaf_blocks": (False,)} if job.model.lora and not checkpointing else {}

    def ranks_differ(self, config: Config) -> bool:
        return config.stage in (1, 2)

    def file(self, config: Config, job: Job, model: Architecture) -> dict[str, Any]:
        # No optimizer or scheduler block: the trainer's own learning rate and schedule stay in charge.
        knobs = config.knobs
        zero: dict[str, Any] = {"stage": config.stage}
        zero |= {key: knobs[knob] for knob, key in _ZERO_KEYS.items() if knob in knobs}
        zero |= offload_blocks(config, job, model)
        if config.leaf_blocks:
            zero["leaf_module"] = {"classes": list(model.block_classes)}
        if config.stage == 3:
            # Without it, Trainer saves a checkpoint that holds no weights.
            zero["stage3_gather_16bit_weights_on_model_save"] = True
        file = {
            "train_batch_size": config.micro_batch * config.grad_accum * job.hardware.ranks,
            "train_micro_batch_size_per_gpu": config.micro_batch,
            "gradient_accumulation_steps": config.grad_accum,
            "gradient_clipping": job.training.gradient_clipping,
            "bf16": {"enabled": job.precision == "bf16"},
            "fp16": {"enabled": job.precision == "fp16"},
            "zero_optimization": zero,
        }
        if job.training.optimizer == "sgd":
            file["zero_allow_untested_optimizer"] = True
        return file

    def trainer_arguments(self, config: Config, job: Job) -> dict[str, Any]:
        return {"deepspeed": self.file_name}

    def number_types(self, config: Config, job: Job) -> dict[str, str]:
        return {"accumulation": job.precision, "reduction": job.precision}

    def footprint(self, config: Config, job: Job, model: ModelFacts) -> Footprint:
        return zero_footprint(config, job, model)
