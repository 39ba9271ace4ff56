"""Each difference between the baseline and a recommendation, with its reason."""

from collections.abc import Iterator, Sequence
from typing import Any

from autotune.configs.paths import Data, leaves
from autotune.configs.schema import AUTO
from autotune.engines.deepspeed import file as deepspeed_file
from autotune.engines.deepspeed.keys import ACCUM, MICRO, TOTAL
from autotune.facts import Architecture
from autotune.knobs import Config, show
from autotune.result import Change
from autotune.spec.job import Job
from autotune.trainers.baseline import baseline_config
from autotune.trainers.exports import Export
from autotune.trainers.reading import baseline_file

# What a knob does when it is raised or turned on, and when it is lowered or turned off.
_EFFECTS = {
    "stage": ("Sharding more state frees memory", "Sharding less state saves communication and hooks, and still fits"),
    "micro_batch": ("Larger passes spread each pass's fixed costs", "Smaller passes hold fewer activations"),
    "grad_accum": ("It keeps the global batch",) * 2,
    "activation_checkpointing": ("Recomputing activations frees memory", "Activations fit, so none is recomputed"),
    "offload_optimizer": ("Optimizer state on the host frees memory", "Optimizer state fits on the faster device"),
    "offload_param": ("Parameters on the host free memory", "Parameters fit on the device, so none is copied in"),
    "reduce_bucket_size": ("Gradients are reduced in fewer, larger calls", "Smaller buckets take less memory"),
    "allgather_bucket_size": ("search.space lists this value",) * 2,
    "overlap_comm": ("Gradients are reduced while backward goes on", "No second gradient buffer is held"),
    "prefetch_bucket_size": ("More weights are gathered ahead of use", "Fewer weights are held ahead of use"),
    "param_persistence_threshold": ("More small weights stay gathered", "Fewer weights stay gathered"),
    "max_live_parameters": ("Prefetching may run further ahead", "Fewer gathered weights are held at once"),
    "max_reuse_distance": ("More weights stay gathered for backward", "Weights are freed sooner after use"),
    "leaf_blocks": ("Each block is gathered at once, with far fewer hooks", "Each layer is gathered only as needed"),
    "hpz_partition_size": ("Backward gathers weights within a smaller group", "No second copy of the weights is held"),
    "sub_group_size": ("The optimizer updates more at once", "The optimizer's working buffer is smaller"),
    "offload_ratio": ("More optimizer state on the host frees memory", "The device updates as much as it has room for"),
    "nvme_optimizer": ("Optimizer state on the drive frees host memory", "Optimizer state fits in host memory"),
    "nvme_param": ("Parameters on the drive free host memory", "Parameters fit in host memory"),
    "pin_memory": ("Copies to and from the host are faster", "Unpinned buffers take less host memory"),
    "cpu_threads": ("More threads update the offloaded state", "Fewer threads contend for memory and cores"),
    "bind_cores": ("Each rank stays on the cores nearest its card", "Ranks may use any core"),
    "placement_policy": ("The fractions fix where each chunk lies", "Gemini places chunks by the memory that is free"),
    "shard_param_frac": ("More chunks are released after use", "More chunks stay gathered for backward"),
    "offload_optim_frac": ("More optimizer state on the host frees memory", "The device updates more of the state"),
    "offload_param_frac": ("Weights on the host free memory", "Weights stay on the device between uses"),
    "warmup_non_model_data_ratio": ("The first step has more room", "The first step keeps more weights on the device"),
    "gpu_margin_mem_ratio": ("More of the free memory takes optimizer state", "More memory stays free"),
    "max_prefetch": ("More chunks are gathered ahead of use", "Fewer chunks are held ahead of use"),
    "shard_group_size": ("Sharding over more ranks frees memory", "Weights are gathered within a smaller group"),
    "sync_each_micro_batch": ("Gradients stay sharded between passes", "Gradients are reduced once a step"),
    "prefetch_blocks": ("More blocks are gathered ahead of use", "Fewer blocks are held ahead of use"),
    "reshard_after_backward": ("Weights are freed between passes", "Weights stay gathered between passes"),
}
# The knob behind each key or block, by any part of its path.
_KNOBS = {
    **{key.removeprefix("stage3_"): knob for knob, (key, _, _) in deepspeed_file.SIZES.items()},
    **{key: key for key in ("stage", "overlap_comm", "offload_optimizer", "offload_param", "activation_checkpointing")},
    **dict.fromkeys(("reshard_after_forward", "distributed_type"), "stage"),
    **dict.fromkeys(("cpu_offload", "offload_params"), "offload_optimizer"),
    MICRO: "micro_batch",
    ACCUM: "grad_accum",
    "leaf_module": "leaf_blocks",
    "ratio": "offload_ratio",
    "pin_memory": "pin_memory",
    "parallelism_config": "shard_group_size",
}
_OUTSIDE = {
    "micro_batch": "per_device_train_batch_size",
    "grad_accum": "gradient_accumulation_steps",
    "activation_checkpointing": "gradient_checkpointing",
    "sync_each_micro_batch": "sync_each_batch",
    "cpu_threads": "OMP_NUM_THREADS",
    "bind_cores": "ACCELERATE_CPU_AFFINITY",
    "prefetch_blocks": "prefetch_blocks",
    "reshard_after_backward": "reshard_after_backward",
}
_OTHER = {
    key: reason
    for keys, reason in {
        (TOTAL,): "It is the global batch that ran",
        ("gradient_clipping", "bf16", "fp16", "bfloat16"): "It states the job's own setting, as every loader reads it",
        ("autotuning",): "With this block, DeepSpeed stops training after a few steps",
        ("gather_16bit_weights_on_model_save",): "Without it, a model saved at stage 3 holds no weights",
        ("zero_allow_untested_optimizer",): "ZeRO refuses the job's optimizer without it",
        ("nvme_path",): "It is the job's hardware.nvme_path, and is needed only where state lies on the drive",
        ("buffer_size", "buffer_count", "max_in_cpu"): "They size the host's buffers for state on the drive",
        ("mixed_precision",): "It is the job's precision",
        ("num_processes", "num_machines", "gpu_ids"): "It matches the job's hardware",
        ("version",): "FSDP2 is what ran",
        (
            "auto_wrap_policy",
            "transformer_layer_cls_to_wrap",
            "min_num_params",
        ): "Each block is one unit, as in the trials",
        ("activation_checkpointing",): "The launch arguments set checkpointing, and Trainer refuses both ways at once",
    }.items()
    for key in keys
}


def changes(config: Config, job: Job, model: Architecture, files: Sequence[Export]) -> tuple[Change, ...]:
    """`files` are the exports of this config. Empty if the job has no baseline."""
    if not (before := baseline_config(job, model)):
        return ()
    theirs, engine_file = baseline_file(job), files[0]
    pairs = [(each.original.data, each.data) for each in files if each.original and each.original.data is not None]
    if theirs and theirs.settings.deepspeed and config.engine == "deepspeed" and not engine_file.original:
        pairs.insert(0, (theirs.settings.deepspeed, engine_file.data))
    found = [each for old, new in pairs for each in _in_file(old, new, before, config, job)]
    told = {_knob(each.key, before, config) for each in found} - _OUTSIDE.keys()
    if config.engine != before.engine:
        names = " or ".join(each.name for each in files)
        reason = f"{config.method} takes {before.method}'s place; launch with {names}"
        found.insert(0, Change(key="engine", before=before.engine, after=config.engine, reason=reason))
    elif config.engine == "fsdp" and "offload_optimizer" in told:
        told.add("offload_param")
    for knob in _EFFECTS:
        old, new = _value(before, knob, job), _value(config, knob, job)
        key = _OUTSIDE.get(knob, knob)
        listed = knob in told or any(each.key == key for each in found)
        # A new engine's knobs are listed too, but not those that it leaves out of use.
        differs = old != new if old is not None else config.engine != before.engine and knob in config.knobs
        if new is not None and differs and not listed:
            found.append(Change(key=key, before=old, after=new, reason=_effect(knob, old, new)))
    return tuple(found)


def _value(config: Config, knob: str, job: Job) -> Any:
    """A knob that is out of use has the value that stands for that."""
    idle: Data = {"hpz_partition_size": 1} if config.family == ("deepspeed", 3) else {}
    if config.engine == "fsdp" and config.stage:
        idle = {"shard_group_size": job.hardware.ranks, "sync_each_micro_batch": False}
        idle |= {"prefetch_blocks": 0, "reshard_after_backward": True}
    return (idle | config.knobs).get(knob)


def _effect(knob: str, old: Any, new: Any) -> str:
    if old is None:
        return "It is the value that ran"
    return _EFFECTS[knob][0 if new > old else 1]


def _parts(path: str) -> list[str]:
    return [part.removeprefix("stage3_").removeprefix("fsdp_") for part in path.split(".")]


def _knob(path: str, before: Config, config: Config) -> str | None:
    """The outermost that has changed, of those that the path names."""
    parts = _parts(path)
    named = [_KNOBS[part] for part in parts if part in _KNOBS]
    if named and parts[-1] == "device":
        named.append(named[0].replace("offload", "nvme"))
    return next((knob for knob in named if getattr(before, knob) != getattr(config, knob)), next(iter(named), None))


def _in_file(old: Data, new: Data, before: Config, config: Config, job: Job) -> Iterator[Change]:
    was, now = dict(leaves(old)), dict(leaves(new))
    for path in was | now:
        if was.get(path) != now.get(path):
            reason = _reason(path, was.get(path), now.get(path), before, config, job)
            yield Change(key=path, before=was.get(path), after=now.get(path), reason=reason)


def _reason(path: str, was: Any, now: Any, before: Config, config: Config, job: Job) -> str:
    parts, knob = _parts(path), _knob(path, before, config)
    if config.engine == "deepspeed" and parts[0] in ("deepspeed_config", "mixed_precision"):
        if parts[-1] in ("deepspeed_config_file", "deepspeed_multinode_launcher"):
            return "It launches with the tuned file, which holds settings that accelerate has no keys for"
        if now is None:
            return "The DeepSpeed file holds it now, and accelerate refuses it in both"
    if config.engine != before.engine and path.startswith(("distributed_type", f"{before.engine}_config.")):
        return f"The launcher starts {config.method} in place of {before.method}"
    if knob and parts[0] != "autotuning":
        old, new = _value(before, knob, job), _value(config, knob, job)
        if new is not None and old != new:
            return _effect(knob, old, new) + f' ("auto" gave {show(old)})' * (was == AUTO and old is not None)
    if known := next((_OTHER[part] for part in parts if part in _OTHER), None):
        return known
    if isinstance(was, list) or was == "all":
        return "A real run takes one value of those that were listed"
    if now is None:
        return f"{config.method} does not use it in this form"
    return f"{config.method} needs it stated, to run as its trial did"
