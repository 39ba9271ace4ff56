"""An accelerate file: its keys, its findings and its settings."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Annotated

from pydantic import Field

from autotune.configs.findings import Finding, finding
from autotune.configs.paths import Data, get
from autotune.configs.schema import ANY, AUTO, COUNT, FLAG, NUMBER, STAGE, TEXT, Block, Sieve, Value, each, one_of
from autotune.configs.settings import Settings
from autotune.engines.deepspeed.keys import ACCUM, MICRO, TOTAL, ZERO
from autotune.engines.deepspeed.settings import deepspeed_settings
from autotune.engines.fsdp.settings import ACCELERATE_BLOCK, accelerate_fsdp_settings
from autotune.values import Precision

DATA_PARALLEL = tuple(f"MULTI_{kind}" for kind in ("GPU", "CPU", "NPU", "MLU", "SDAA", "MUSA", "XPU", "HPU", "NEURON"))
LINKED_FILE = "deepspeed_config.deepspeed_config_file"
REPLICAS, SHARDS = (f"parallelism_config_dp_{kind}_size" for kind in ("replicate", "shard"))
# accelerate refuses these, and mixed_precision, beside a DeepSpeed file.
INLINE = {
    "zero_stage": STAGE.or_null,
    "gradient_accumulation_steps": COUNT.or_null,
    "gradient_clipping": NUMBER.or_null,
    **each(one_of("none", "cpu", "nvme", case=str.lower).or_null, "offload_optimizer_device offload_param_device"),
    **each(TEXT.or_null, "offload_optimizer_nvme_path offload_param_nvme_path"),
    "zero3_save_16bit_model": FLAG.or_null,
}
_DEEPSPEED = Block(
    {
        **INLINE,
        "zero3_init_flag": FLAG.or_null,
        **each(TEXT.or_null, "deepspeed_config_file deepspeed_hostfile deepspeed_moe_layer_cls_names"),
        **each(TEXT.or_null, "deepspeed_exclusion_filter deepspeed_inclusion_filter deepspeed_multinode_launcher"),
    },
    unknown="warning",
    nullable=True,
    retired=dict.fromkeys(
        ("stage", ZERO), ("error", "is DeepSpeed's name, which accelerate ignores; write zero_stage")
    ),
    vital=("zero_stage", "deepspeed_config_file"),
)
_OTHER_DEGREES = {"tp": "tensor", "cp": "context", "sp": "sequence"}
_PARALLELISM = Block(
    {
        **dict.fromkeys((REPLICAS, SHARDS, *(f"parallelism_config_{kind}_size" for kind in _OTHER_DEGREES)), COUNT),
        **{f"parallelism_config_{key}": ANY for key in ("cp_backend", "cp_comm_strategy", "sp_backend")},
        **{f"parallelism_config_sp_{key}": ANY for key in ("seq_length", "seq_length_is_variable")},
        "parallelism_config_sp_attn_implementation": ANY,
    },
    unknown="warning",
    nullable=True,
)
_BARE_COUNT = Value(Annotated[int, Field(strict=True, ge=1)], "a whole number of 1 or more, without quotes")
FILE = Block(
    {
        "compute_environment": one_of("LOCAL_MACHINE"),
        "distributed_type": one_of("NO", "DEEPSPEED", "FSDP", *DATA_PARALLEL, "XLA", "MEGATRON_LM"),
        "mixed_precision": one_of("no", "bf16", "fp16", "fp8", case=str.lower).or_null,
        "num_processes": COUNT,
        "num_machines": _BARE_COUNT,
        "gpu_ids": Value(str | None, "text in quotes, such as '0,1' or all"),
        "deepspeed_config": _DEEPSPEED,
        "fsdp_config": ACCELERATE_BLOCK,
        "parallelism_config": _PARALLELISM,
        **each(ANY, "use_cpu debug machine_rank main_process_ip main_process_port rdzv_backend same_network fp16"),
        **each(ANY, "main_training_function enable_cpu_affinity downcast_bf16 command_file commands dynamo_backend"),
        **each(ANY, "fp8_config megatron_lm_config mpirun_config dynamo_config"),
        **each(ANY, "tpu_name tpu_zone tpu_use_cluster tpu_use_sudo tpu_vm tpu_env"),
    }
)
_AUTOS = ("deepspeed_config.gradient_accumulation_steps", "deepspeed_config.gradient_clipping")
_PRECISIONS: dict[str, Precision] = {"no": "fp32", "bf16": "bf16", "fp16": "fp16"}


def accelerate_settings(data: Data, linked: Settings | None) -> Settings:
    """`linked` is the DeepSpeed file that it names, if that is at hand."""
    sieve = Sieve(FILE, "accelerate", _AUTOS)
    # YAML reads a bare NO as false, which happens to launch one process too.
    file = sieve.sift(data | {"distributed_type": "NO"} if data.get("distributed_type") is False else data)
    kind, mixed = file.get("distributed_type"), file.get("mixed_precision", "fp16" if file.get("fp16") else None)
    if kind == "DEEPSPEED":
        settings = _deepspeed(file, mixed, linked)
    elif kind == "FSDP":
        settings = accelerate_fsdp_settings(file.get("fsdp_config", {}))
    else:
        settings = Settings("fsdp", 0 if kind in ("NO", *DATA_PARALLEL) else None)
    mesh = file.get("parallelism_config", {})
    unsupported = [
        f"parallelism_config asks for {name} parallelism"
        for short, name in _OTHER_DEGREES.items()
        if mesh.get(f"parallelism_config_{short}_size", 1) > 1
    ]
    unsupported += [f"distributed_type asks for {kind}"] * (kind in ("XLA", "MEGATRON_LM"))
    unsupported += ["mixed_precision asks for fp8"] * (mixed == "fp8")
    backend = get(file, "dynamo_config.dynamo_backend") or file.get("dynamo_backend") or "no"
    unsupported += ["dynamo_config asks for torch.compile"] * (str(backend).lower() != "no")
    return dataclasses.replace(
        settings,
        precisions=(_PRECISIONS[mixed],) if mixed in _PRECISIONS else settings.precisions,
        ranks=file.get("num_processes"),
        shard_over=mesh.get(SHARDS, 1) if kind == "FSDP" and mesh.get(REPLICAS, 1) > 1 else settings.shard_over,
        unsupported=(*settings.unsupported, *unsupported),
        findings=(*sieve.findings, *_launch(file, data), *settings.findings),
    )


def _launch(file: Data, data: Data) -> Iterator[Finding]:
    kind, processes = file.get("distributed_type"), file.get("num_processes")
    if "distributed_type" not in data:
        yield finding("error", "distributed_type", "is missing; add DEEPSPEED, FSDP or MULTI_GPU")
    for block, needed in (("deepspeed_config", "DEEPSPEED"), ("fsdp_config", "FSDP")):
        if file.get(block) and kind not in (None, needed):
            rule = f"does nothing while distributed_type is {kind}; set that to {needed}, or remove the block"
            yield finding("warning", block, rule)
    if "num_processes" not in data and kind not in (None, "NO"):
        yield finding("advice", "num_processes", "is missing; add it, or pass --num_processes to accelerate launch")
    if processes and processes % (machines := file.get("num_machines", 1)):
        rule = f"is {processes}, but counts the ranks of all {machines} machines; use a multiple of {machines}"
        yield finding("error", "num_processes", rule)
    if kind == "NO" and (processes or 1) > 1:
        yield finding("warning", "num_processes", "is ignored while distributed_type is NO; set that to MULTI_GPU")
    mesh = file.get("parallelism_config", {})
    degrees = math.prod(size for key, size in mesh.items() if key.endswith("_size"))
    if kind == "FSDP" and processes and degrees not in (1, processes):
        rule = f"has sizes that multiply to {degrees}, but num_processes is {processes}; make them equal"
        yield finding("error", "parallelism_config", rule)


def _deepspeed(file: Data, mixed: str | None, linked: Settings | None) -> Settings:
    block = file.get("deepspeed_config", {})
    if not linked_path(file):
        inline = deepspeed_settings(_as_deepspeed_file(block, mixed))
        return dataclasses.replace(inline, findings=tuple(_inline_findings(block, inline)))
    clashing = [f"deepspeed_config.{key}" for key in INLINE if key in block] + ["mixed_precision"] * bool(mixed)
    rule = "is refused beside deepspeed_config_file; remove it, and set it in the DeepSpeed file"
    findings = [finding("error", key, rule) for key in clashing]
    if not linked:
        findings.append(finding("advice", LINKED_FILE, "names a file that is not at hand; check that file too"))
    settings = linked or Settings("deepspeed", None)
    return dataclasses.replace(settings, findings=(*findings, *settings.findings))


def linked_path(data: Data) -> str | None:
    path = get(data, LINKED_FILE)
    return path if data.get("distributed_type") == "DEEPSPEED" and isinstance(path, str) and path != "none" else None


def _as_deepspeed_file(block: Data, mixed: str | None) -> Data:
    """What accelerate's DeepSpeedPlugin makes of inline settings."""
    given = {key: value for key, value in block.items() if value is not None}
    zero: Data = {"stage": given.get("zero_stage", 2)}
    for name in ("offload_optimizer", "offload_param"):
        if (device := given.get(f"{name}_device", "none")) != "none":
            zero[name] = {"device": device} | (
                {"nvme_path": given.get(f"{name}_nvme_path")} if device == "nvme" else {}
            )
    zero["stage3_gather_16bit_weights_on_model_save"] = given.get("zero3_save_16bit_model", False)
    if classes := given.get("deepspeed_moe_layer_cls_names"):
        zero["leaf_module"] = {"classes": classes.split(",")}
    return {
        TOTAL: AUTO,
        MICRO: AUTO,
        ACCUM: given.get(ACCUM, AUTO),
        "gradient_clipping": given.get("gradient_clipping", AUTO),
        **{name: {"enabled": mixed == name if mixed else AUTO} for name in ("bf16", "fp16")},
        ZERO: zero,
    }


def _inline_findings(block: Data, inline: Settings) -> Iterator[Finding]:
    if block.get("zero_stage") is None:
        yield finding("advice", "deepspeed_config.zero_stage", "is not set, so stage 2 runs; add it to be plain")
    if block.get("zero3_init_flag") and inline.stage != 3:
        yield finding("warning", "deepspeed_config.zero3_init_flag", "does nothing below stage 3; set it to false")
    for name, acting in zip(("offload_optimizer", "offload_param"), inline.offloads, strict=True):
        device, path = block.get(f"{name}_device") or "none", f"deepspeed_config.{name}"
        if device != acting:
            yield finding(
                "warning", f"{path}_device", f"offloads nothing at stage {inline.stage}; use none, or stage 3"
            )
        elif device == "nvme" and not block.get(f"{name}_nvme_path"):
            yield finding("error", f"{path}_nvme_path", "is missing, so nothing reaches the drive; name a folder on it")
        elif device == "nvme":
            variable = f"ACCELERATE_DEEPSPEED_{name.upper()}_NVME_PATH"
            yield finding("advice", f"{path}_nvme_path", f"is not passed on by accelerate launch; also set {variable}")
