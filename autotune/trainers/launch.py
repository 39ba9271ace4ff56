"""What must be set outside a downloaded file, for each way of launching it."""

import json
import shlex
from collections.abc import Sequence
from typing import Any

from autotune.configs.paths import get, leaves
from autotune.cost.memory import limit_gib
from autotune.engines.base import binds_cores
from autotune.engines.registry import ENGINES
from autotune.facts import Architecture, Machine
from autotune.knobs import Config
from autotune.result import Launch
from autotune.spec.job import Job
from autotune.trainers.changes import changes
from autotune.trainers.exports import Export, exports, file_names, trial_file
from autotune.trainers.plain_python import plain_python


def launch_for(
    config: Config, job: Job, machine: Machine, model: Architecture | None = None, *, baseline: bool = False
) -> Launch:
    """Without `model` there are no `python` and `changes`."""
    engine = ENGINES[config.engine]
    files = exports(config, job, model, baseline=baseline) if model else ()
    own_file = files[0] if files else None
    arguments = _arguments(config, job, own_file) if engine.has_trainer else {}
    env = engine.environment(config, job) | _environment(config, job, machine)
    launch = Launch(
        engine=config.engine,
        file=engine.file_name,
        trainer_arguments=arguments,
        env=env,
        command=command(env, torchrun(job), ["train.py", *as_flags(arguments)]),
        calls=engine.calls(config),
        number_types=_number_types(config, job, own_file),
        files=file_names(config.engine),
        accelerate_command=_accelerate_command(config, job, machine, files) if engine.has_trainer else None,
    )
    if not (model and own_file):
        return launch
    read = own_file.data if config.engine == "deepspeed" else trial_file(config, job, model, baseline=baseline)
    python = plain_python(config, job, model, read, limit_gib(job, machine))
    return launch.model_copy(update={"python": python, "changes": changes(config, job, model, files)})


def _accelerate_command(config: Config, job: Job, machine: Machine, files: Sequence[Export]) -> str:
    words = ["accelerate", "launch", "--config_file", file_names(config.engine)[1]]
    if job.hardware.nodes > 1:
        words += ["--main_process_ip", "FIRST_NODE", "--machine_rank", "NODE_RANK"]
    if config.engine == "deepspeed" and job.precision != "fp32":
        # accelerate refuses it in its own file, beside a DeepSpeed file.
        words += ["--mixed_precision", job.precision]
    arguments = _arguments(config, job, files[1] if files else None)
    # Its file holds these, and the mesh.
    remaining = {key: value for key, value in arguments.items() if key not in ("deepspeed", "fsdp", "fsdp_config")}
    return command(_environment(config, job, machine), words, ["train.py", *as_flags(remaining)])


def decided_arguments(config: Config, job: Job) -> dict[str, Any]:
    """The TrainingArguments that a config decides."""
    return {
        **ENGINES[config.engine].trainer_arguments(config, job),
        "per_device_train_batch_size": config.micro_batch,
        "gradient_accumulation_steps": config.grad_accum,
        "gradient_checkpointing": config.activation_checkpointing,
        **({job.precision: True} if job.precision != "fp32" else {}),
        **({"use_cpu": True} if job.hardware.device == "cpu" else {}),
    }


def _arguments(config: Config, job: Job, file: Export | None) -> dict[str, Any]:
    # The user's own FSDP file may do the checkpointing, and Trainer refuses both ways at once.
    switches = dict(leaves(file.data)) if file and config.engine == "fsdp" else {}
    in_file = any(on is True and path.endswith("activation_checkpointing") for path, on in switches.items())
    return decided_arguments(config, job) | {
        "gradient_checkpointing": config.activation_checkpointing and not (in_file and config.stage),
        "max_grad_norm": job.training.gradient_clipping,
        # Trainer has no plain Adam; AdamW is the same thing at its default weight decay of 0.
        "optim": "adamw_torch_fused" if job.training.optimizer.startswith("adam") else job.training.optimizer,
    }


def _environment(config: Config, job: Job, machine: Machine) -> dict[str, str]:
    hardware, env = job.hardware, {}
    if hardware.device == "cpu" or config.offload_optimizer:
        # Both launchers would give each rank one thread.
        env["OMP_NUM_THREADS"] = str(config.cpu_threads or machine.threads(hardware.devices_per_node))
    if binds_cores(config, job):
        # Keeps each rank's host optimizer on the cores nearest its card. The launcher ignores its file's key for this.
        env["ACCELERATE_CPU_AFFINITY"] = "1"
    if hardware.device == "cpu" and config.engine == "deepspeed":
        env |= {"DS_ACCELERATOR": "cpu", "LOCAL_SIZE": str(hardware.devices_per_node)}
    return env


def as_flags(arguments: dict[str, Any]) -> list[str]:
    words = []
    for name, value in arguments.items():
        # A true flag stands alone: Trainer would read `--fsdp true` as the name of a strategy.
        words += [f"--{name}", *([] if value is True else [value if isinstance(value, str) else json.dumps(value)])]
    return words


def torchrun(job: Job) -> list[str]:
    hardware = job.hardware
    nodes = ["--nnodes", str(hardware.nodes), "--rdzv_backend", "c10d", "--rdzv_endpoint", "FIRST_NODE:29400"]
    return ["torchrun", "--nproc_per_node", str(hardware.devices_per_node), *nodes * (hardware.nodes > 1)]


def command(env: dict[str, str], launcher: list[str], script: list[str]) -> str:
    return shlex.join([*(f"{name}={value}" for name, value in env.items()), *launcher, *script])


def _number_types(config: Config, job: Job, file: Export | None) -> dict[str, str]:
    types = {"compute": job.precision, "master_weights": "fp32", **ENGINES[config.engine].number_types(config, job)}
    for name, path in (("accumulation", "data_types.grad_accum_dtype"), ("reduction", "communication_data_type")):
        if file and isinstance(own := get(file.data, path), str):
            types[name] = own.lower()
    return types
