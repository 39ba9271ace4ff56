"""The accelerate file that launches a config, made from the user's own if they have one."""

import copy

from autotune.configs.paths import Data
from autotune.configs.schema import AUTO
from autotune.engines.deepspeed.keys import ACCUM
from autotune.engines.fsdp.memory import mesh_shape
from autotune.engines.fsdp.revision import revised_accelerate_block
from autotune.engines.registry import ENGINES
from autotune.knobs import Config
from autotune.spec.job import Job
from autotune.trainers.accelerate_settings import DATA_PARALLEL, INLINE, REPLICAS, SHARDS, linked_path


def accelerate_file(theirs: Data | None, config: Config, job: Job, engine_file: Data, *, as_it_is: bool) -> Data:
    """`as_it_is`: their file already describes this config, so only the job's own numbers are set."""
    file: Data = copy.deepcopy(theirs) if theirs else {"compute_environment": "LOCAL_MACHINE"}
    hardware = job.hardware
    if not (theirs and as_it_is) or linked_path(file):
        if config.engine == "deepspeed":
            _set_deepspeed(file, config, job)
        else:
            _set_fsdp(file, config, job, engine_file)
    elif config.engine == "deepspeed" and (file.get("deepspeed_config") or {}).get(ACCUM) not in (None, AUTO):
        file["deepspeed_config"][ACCUM] = config.grad_accum
    if file.get("num_machines", 1 if theirs else None) != hardware.nodes:
        file["num_machines"] = hardware.nodes
    file["num_processes"] = hardware.ranks
    if hardware.ranks > 1 and file["distributed_type"] in ("NO", False):
        file["distributed_type"] = "MULTI_GPU"
    if file.get("gpu_ids") not in (None, "all") and file["gpu_ids"].count(",") + 1 < hardware.devices_per_node:
        file["gpu_ids"] = "all"
    return file


def _set_deepspeed(file: Data, config: Config, job: Job) -> None:
    file["distributed_type"] = "DEEPSPEED"
    for key in ("mixed_precision", "fp16", "fsdp_config", "parallelism_config"):
        if file.get(key) not in (None, {}):
            del file[key]
    block = {key: value for key, value in (file.get("deepspeed_config") or {}).items() if key not in INLINE}
    block["deepspeed_config_file"] = ENGINES["deepspeed"].file_name
    if block.get("zero3_init_flag") and config.stage < 3:
        block["zero3_init_flag"] = False
    if job.hardware.nodes > 1:
        # The default wants a hostfile and ssh between the nodes.
        block.setdefault("deepspeed_multinode_launcher", "standard")
    file["deepspeed_config"] = block


def _set_fsdp(file: Data, config: Config, job: Job, engine_file: Data) -> None:
    was_fsdp = file.get("distributed_type") == "FSDP"
    if config.stage:
        file["distributed_type"] = "FSDP"
        file["fsdp_config"] = revised_accelerate_block((was_fsdp and file.get("fsdp_config")) or {}, engine_file)
    elif job.hardware.ranks == 1 or file.get("distributed_type") not in DATA_PARALLEL:
        file["distributed_type"] = "MULTI_GPU" if job.hardware.ranks > 1 else "NO"
    for key in ("deepspeed_config", "parallelism_config", *(() if config.stage else ("fsdp_config",))):
        if file.get(key):
            del file[key]
    replicas, group = mesh_shape(config, job)
    if replicas > 1:
        file["parallelism_config"] = {REPLICAS: replicas, SHARDS: group}
    file["mixed_precision"] = "no" if job.precision == "fp32" else job.precision
