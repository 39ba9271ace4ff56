"""Reads an accelerate file's keys into findings and settings."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Annotated

from pydantic import Field

from autotune.configs.findings import Finding, finding
from autotune.configs.paths import Data, get
from autotune.configs.schema import ANY, COUNT, Block, Sieve, Value, each, one_of
from autotune.configs.settings import Settings
from autotune.engines.deepspeed import accelerate as deepspeed
from autotune.engines.fsdp.revision import DATA_PARALLEL, REPLICAS, SHARDS
from autotune.engines.fsdp.settings import ACCELERATE_BLOCK, accelerate_fsdp_settings
from autotune.values import Precision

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
        "deepspeed_config": deepspeed.BLOCK,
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
        settings = deepspeed.block_settings(file, mixed, linked)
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
