"""Small jobs, models and knobs that CPU ranks can run."""

import yaml

from autotune.engines.registry import ENGINES


def tiny_job(**sections):
    job = {
        "model": {"preset": "tiny"},
        "training": {"seq_len": 32, "global_batch": 8},
        "hardware": {"device": "cpu", "devices_per_node": 2},
    }
    for name, values in sections.items():
        job[name] = values if name in ("model", "name") else job.get(name, {}) | values
    return job


def write_job(folder, job, name="job.yaml"):
    (folder / name).write_text(yaml.safe_dump(job))
    return folder / name


ON_CPU = ["deepspeed", "fsdp"]
STAGES = [(name, stage) for name in ON_CPU for stage in ENGINES[name].stages]
CHECKPOINT = {"activation_checkpointing": True}
OFFLOAD = {"offload_optimizer": True, "offload_param": True}
SMALL = {
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "intermediate_size": 96,
    "vocab_size": 300,
}
MODELS = {
    "masked": {"config": {"model_type": "bert", **SMALL}},
    "encoder_decoder": {"config": {"model_type": "t5", "d_model": 64, "d_ff": 96, "num_layers": 2, "vocab_size": 300}},
    "experts": {"config": {"model_type": "mixtral", "num_key_value_heads": 2, "num_local_experts": 4, **SMALL}},
    "tied": {"config": {"model_type": "gpt2", "n_embd": 64, "n_layer": 2, "n_head": 4, "vocab_size": 300}},
    "lora": {"preset": "tiny", "lora": {"rank": 4, "targets": ["q_proj", "v_proj"]}},
}
ON_DRIVE = {**OFFLOAD, "nvme_optimizer": True, "nvme_param": True}
PINNED = {"engines": "deepspeed", "max_trials": 1, "space": {"stage": 3, "micro_batch": 2, **ON_DRIVE}}
# DeepSpeed keeps a tensor of under a megabyte in memory.
WIDE = {"config": {"model_type": "llama", **SMALL, "hidden_size": 512, "intermediate_size": 1100}}
