"""A config as a few lines for a training loop of one's own."""

from autotune.configs.paths import Data, get
from autotune.configs.schema import AUTO
from autotune.engines.base import binds_cores
from autotune.engines.deepspeed.file import DEFAULT_CLIPPING
from autotune.engines.deepspeed.keys import TOTAL
from autotune.engines.deepspeed.revision import TRAINER_VALUES, filled_in
from autotune.engines.fsdp.engine import bucket_cap_mb
from autotune.engines.fsdp.memory import mesh_shape
from autotune.engines.fsdp.settings import CLASSES
from autotune.engines.gemini.lines import gemini_lines
from autotune.engines.registry import ENGINES
from autotune.facts import Architecture
from autotune.knobs import Config
from autotune.spec.job import Job

_DTYPES = {"bf16": "torch.bfloat16", "fp16": "torch.float16", "fp32": "torch.float32"}
_OPTIMIZERS = {
    "adamw": "torch.optim.AdamW(trainable, lr=learning_rate, weight_decay=0.0, fused=True)",
    "adam": "torch.optim.Adam(trainable, lr=learning_rate, fused=True)",
    "sgd": "torch.optim.SGD(trainable, lr=learning_rate)",
    "adafactor": "transformers.Adafactor(trainable, lr=learning_rate, scale_parameter=False, relative_step=False)",
}
_TRAINABLE = "trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]"


def plain_python(config: Config, job: Job, model: Architecture, file: Data, limit_gib: float | None = None) -> str:
    """`file` is the download for DeepSpeed, and the trial's file for FSDP."""
    if config.engine == "colossalai":
        imports, body = gemini_lines(config, job, _loss(job, "model"), limit_gib)
    else:
        imports, body = (_deepspeed if config.engine == "deepspeed" else _torch)(config, job, model, file)
    where = "on the host, or lazily built" if config.engine == "colossalai" else "in fp32 on this rank's device"
    checkpointing = ['model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})']
    if job.model.factory and config.activation_checkpointing:
        imports += ["from functools import partial", "from torch.utils.checkpoint import checkpoint"]
        checkpointing = [
            f"for block in {_modules([*model.block_classes])}:",
            "    block.forward = partial(checkpoint, block.forward, use_reentrant=False)",
        ]
    taken = "for loss_of(model, batch), your factory's loss" if job.model.factory else "as keyword arguments"
    lines = [
        f"# Yours: a process group, learning_rate, model ({where}), and batches",
        f"# (this rank's micro-batches of {config.micro_batch}, {taken}).",
        *imports,
        *["import transformers"] * (job.training.optimizer == "adafactor"),
        *["from accelerate.utils import set_numa_affinity"] * binds_cores(config, job),
        "",
        *["set_numa_affinity(torch.cuda.current_device())"] * binds_cores(config, job),
        *checkpointing * config.activation_checkpointing,
        *body,
    ]
    return "\n".join(lines) + "\n"


def _modules(classes: list[str]) -> str:
    return f"[module for module in model.modules() if type(module).__name__ in {classes!r}]"


def _loss(job: Job, model: str) -> str:
    return f"loss = loss_of({model}, batch)" if job.model.factory else f"loss = {model}(**batch).loss"


def _deepspeed(config: Config, job: Job, model: Architecture, file: Data) -> tuple[list[str], list[str]]:
    lines = [f"with open({ENGINES['deepspeed'].file_name!r}) as file:", "    config = json.load(file)"]
    # Bare DeepSpeed fills in nothing.
    values = {path: repr(value) for path, value in (filled_in(file, config, job, model) | TRAINER_VALUES).items()}
    values |= dict.fromkeys(("optimizer.params.lr", "scheduler.params.warmup_max_lr"), "learning_rate")
    values["scheduler.params.total_num_steps"] = f"len(batches) // {config.grad_accum}"
    implied = {TOTAL: values[TOTAL], "gradient_clipping": repr(DEFAULT_CLIPPING)}
    for path, value in values.items():
        first, _, rest = path.partition(".")
        missing = get(file, path) is None and path not in TRAINER_VALUES and value != implied.get(path, "False")
        if get(file, path) == AUTO or (missing and not rest):
            lines.append(f"config{''.join(f'[{key!r}]' for key in path.split('.'))} = {value}")
        elif missing:
            lines.append(f"config[{first!r}] = {{{rest!r}: {value}}}")
    lines.append(_TRAINABLE)
    optimizer = _OPTIMIZERS[job.training.optimizer]
    if config.offload_optimizer and file.get("zero_force_ds_cpu_optimizer", True):
        adamw = job.training.optimizer == "adamw"
        optimizer = f"deepspeed.ops.adam.DeepSpeedCPUAdam(trainable, lr=learning_rate, adamw_mode={adamw})"
    given = "model_parameters=trainable" if file.get("optimizer") else "optimizer=optimizer"
    # DeepSpeed lowers the weights' type, but not the inputs'.
    casts = bool(job.model.factory) and job.precision != "fp32"
    lower = f"lambda x: x.to({_DTYPES[job.precision]}) if x.is_floating_point() else x"
    lines += [] if file.get("optimizer") else [f"optimizer = {optimizer}"]
    lines += [
        f"engine, *_ = deepspeed.initialize(model=model, config=config, {given})",
        "for batch in batches:",
        *[f"    batch = torch.utils._pytree.tree_map_only(torch.Tensor, {lower}, batch)"] * casts,
        f"    {_loss(job, 'engine')}",
        "    engine.backward(loss)",
        "    engine.step()",
    ]
    return ["import json", "import deepspeed", "import torch"], lines


def _torch(config: Config, job: Job, model: Architecture, file: Data) -> tuple[list[str], list[str]]:
    device, dtype, accum = job.hardware.device, _DTYPES[job.precision], config.grad_accum
    if config.stage:
        imports, lines = _sharding(config, job, file)
        # Each setting holds until it is set again.
        before = ["model.set_requires_gradient_sync(last)"] * (accum > 1 and not config.sync_each_micro_batch)
        before += ["model.set_reshard_after_backward(last)"] * (config.reshard_after_backward is False)
        forward = [_loss(job, "model")]
    else:
        imports = ["from torch.nn.parallel import DistributedDataParallel"]
        lines = [f"model = DistributedDataParallel(model, bucket_cap_mb={bucket_cap_mb(config)})"]
        before = ["model.require_backward_grad_sync = last"] * (accum > 1)
        autocast = job.precision != "fp32"
        forward = [f"with torch.autocast({device!r}, {dtype}):"] * autocast
        forward.append("    " * autocast + _loss(job, "model"))
    clipping = job.training.gradient_clipping
    update = [f"torch.nn.utils.clip_grad_norm_(trainable, {clipping})"] * bool(clipping)
    lines += [_TRAINABLE, f"optimizer = {_OPTIMIZERS[job.training.optimizer]}"]
    if job.precision == "fp16":
        lines.append(f"scaler = torch.amp.GradScaler({device!r})")
        backward = f"scaler.scale(loss / {accum}).backward()"
        update = ["scaler.unscale_(optimizer)", *update, "scaler.step(optimizer)", "scaler.update()"]
    else:
        backward, update = f"(loss / {accum}).backward()", [*update, "optimizer.step()"]
    lines.append("for number, batch in enumerate(batches, 1):")
    lines += [f"    {line}" for line in (f"last = number % {accum} == 0", *before, *forward, backward, "if last:")]
    lines += [f"        {line}" for line in (*update, "optimizer.zero_grad()")]
    return ["import torch", *imports], lines


def _sharding(config: Config, job: Job, file: Data) -> tuple[list[str], list[str]]:
    device, dtype = job.hardware.device, _DTYPES[job.precision]
    replicas, group = mesh_shape(config, job)
    shape = f'({replicas}, {group}), mesh_dim_names=("replicate", "shard")' if replicas > 1 else f"({group},)"
    offload = [f"    offload_policy=fsdp.CPUOffloadPolicy(pin_memory={device == 'cuda'}),"] * config.offload_param
    lines = [
        "options = dict(",
        f"    mesh=init_device_mesh({device!r}, {shape}),",
        f"    mp_policy=fsdp.MixedPrecisionPolicy(param_dtype={dtype}, reduce_dtype={dtype}),",
        *offload,
        ")",
        f"blocks = {_modules(file.get(CLASSES, []))}",
        "for block in reversed(blocks):",
        f"    fsdp.fully_shard(block, reshard_after_forward={config.stage == 3}, **options)",
    ]
    lines += [
        'if hasattr(model, "get_input_embeddings") and not getattr(model.config, "tie_word_embeddings", False):',
        f"    fsdp.fully_shard(model.get_input_embeddings(), reshard_after_forward={config.stage == 3}, **options)",
        "fsdp.fully_shard(model, **options)",
    ]
    if ahead := config.prefetch_blocks:
        lines += [
            "for i, block in enumerate(blocks):",
            f"    block.set_modules_to_forward_prefetch(blocks[i + 1 : i + {ahead + 1}])",
            f"    block.set_modules_to_backward_prefetch(blocks[max(i - {ahead}, 0) : i][::-1])",
        ]
    return ["from torch.distributed import fsdp", "from torch.distributed.device_mesh import init_device_mesh"], lines
