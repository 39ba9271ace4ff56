"""The downloads really train: under Trainer, `accelerate launch`, bare DeepSpeed and plain PyTorch."""

import json
import os

import numpy as np
import pytest

from autotune.client import Refused
from autotune.jobs.parse import parse_job
from autotune.local.outputs import FILE_NAMES, write_outputs
from autotune.protocol import PROTOCOL
from autotune.spec.presets import PRESETS
from autotune.trainers.baseline import baseline_config
from autotune.trainers.exports import downloads
from autotune.trainers.launch import launch_for
from autotune_worker.launch.spec import LaunchSpec
from benchmarks.rig import choose
from benchmarks.service import ProtocolWorker, free_port, gpt2_job
from tests.conftest import tiny_job
from tests.test_api import drive
from tests.test_baseline_files import AUTO, MACHINE, MODEL, ONE, TWO_NODES, job_of
from tests.test_check import ADAMW, DECAY, accelerate, ds, fsdp
from tests.test_check_schemas import as_accelerate_launches
from tests.test_run import train_with

# DeepSpeed's own fused Adam would take a minute to compile.
TORCH_ADAMW = {"type": "AdamW", "params": {**ADAMW["params"], "torch_adam": True}}
WITH_OPTIMIZER = json.dumps(json.loads(AUTO) | {"optimizer": TORCH_ADAMW})
WITH_SCHEDULER = json.dumps(json.loads(WITH_OPTIMIZER) | {"scheduler": DECAY})
INLINE = accelerate("DEEPSPEED", {"mixed_precision": "no"}, zero_stage=3, zero3_init_flag=True)
SEARCH = {"engines": ["deepspeed", "fsdp"], "space": {"offload_optimizer": [False, True]}}
RATE, STEPS = 1e-2, 3


def probe(rig, text, **search):
    return rig.probe(parse_job(tiny_job(baseline={"text": text, "config": ONE}, search=SEARCH | search)))


def export(candidates, config, folder, **options):
    job, facts = candidates.job, candidates.facts
    for name, text in downloads(config, job, facts.model, **options).items():
        (folder / name).write_text(text)
    return launch_for(config, job, facts.machine, facts.model, **options)


@pytest.mark.parametrize(
    ("text", "launcher", "engine", "stage", "wrapper"),
    [
        (WITH_SCHEDULER, "command", "deepspeed", 3, "DeepSpeedEngine"),
        (INLINE, "accelerate_command", "deepspeed", 2, "DeepSpeedEngine"),
        (INLINE, "accelerate_command", "fsdp", 0, "DistributedDataParallel"),
    ],
    ids=["torchrun", "accelerate with ZeRO", "accelerate with DDP"],
)
def test_trainer_trains_with_the_user_s_revised_file(rig, tmp_path, text, launcher, engine, stage, wrapper):
    candidates = probe(rig, text)
    launch = export(candidates, choose(candidates, engine, stage, 2, activation_checkpointing=True), tmp_path)
    command = getattr(launch, launcher).replace(" launch ", f" launch --main_process_port {free_port()} ")
    summary = train_with(tmp_path, {"command": command}, PRESETS["tiny"], 32, steps=12)
    assert (summary["steps"], summary["global_batch"], summary["wrapper"]) == (12, 8, wrapper)
    assert summary["losses"][-1] < summary["losses"][0]


def run_lines(rank, argument):
    """In a rank: how far the lines move the weights, and how far one process's plain training does."""
    import torch

    from autotune_worker.runners import runner_class
    from autotune_worker.training.data import make_batch
    from autotune_worker.training.group import join
    from autotune_worker.training.models import build_model
    from tests.rank_tasks import _weights

    job, architecture, config, lines, folder = argument
    runner_class(config.engine).prepare(config, rank)
    join(rank)
    os.chdir(folder)
    size = config.micro_batch
    starts = range(rank.index * size * config.grad_accum, (rank.index + 1) * size * config.grad_accum, size)
    batches = [make_batch(job, architecture, step, range(at, at + size)) for step in range(STEPS) for at in starts]
    model, plain = (build_model(job, architecture, fp32_trainable=True) for _ in range(2))
    first = _weights(plain)
    exec(lines, {"model": model, "batches": batches, "learning_rate": RATE})
    optimizer = torch.optim.AdamW(plain.parameters(), lr=RATE, weight_decay=0.0)
    for step in range(STEPS):
        plain(**make_batch(job, architecture, step, range(8))).loss.backward()
        torch.nn.utils.clip_grad_norm_(plain.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    return [
        np.concatenate([(each[name] - first[name]).ravel() for name in first]) for each in map(_weights, (model, plain))
    ]


OFFLOAD = {"offload_optimizer": True, "offload_param": True}


@pytest.mark.parametrize(
    ("text", "engine", "stage", "knobs"),
    [
        (WITH_OPTIMIZER, "deepspeed", 3, {"activation_checkpointing": True}),
        (AUTO, "deepspeed", 2, {"offload_optimizer": True}),
        (AUTO, "fsdp", 0, {}),
        (AUTO, "fsdp", 2, {"activation_checkpointing": True, "reshard_after_backward": False}),
        (AUTO, "fsdp", 3, {**OFFLOAD, "sync_each_micro_batch": True, "prefetch_blocks": 1}),
    ],
    ids=["ZeRO-3", "ZeRO-2 with offload", "DDP", "FSDP2", "FSDP2 with offload"],
)
def test_the_plain_lines_train_as_one_process_would(rig, tmp_path, text, engine, stage, knobs):
    candidates = probe(rig, text, launcher="torch")
    config = choose(candidates, engine, stage, 2, **knobs)
    argument = candidates.job, candidates.facts.model, config, export(candidates, config, tmp_path).python, tmp_path
    ending = rig.launcher.run(LaunchSpec("tests.test_exports:run_lines", argument, ranks=2, timeout_s=120))
    assert len(ending.results) == 2 and "Traceback" not in ending.log, ending.log
    for moved, expected in ending.results:
        assert np.linalg.norm(moved - expected) < 0.01 * np.linalg.norm(expected)


def test_a_trial_uses_the_file_s_own_optimizer_and_scheduler(rig):
    def loss(peak_rate):
        schedule = {"type": "WarmupLR", "params": {"warmup_max_lr": peak_rate, "warmup_num_steps": 2}}
        candidates = probe(rig, json.dumps(json.loads(WITH_OPTIMIZER) | {"scheduler": schedule}))
        outcome = rig.run(candidates, candidates.baseline, purpose="baseline", min_seconds=0)
        assert outcome.state == "ok"
        return outcome.loss

    # On random tokens, steps this large can only do harm.
    assert loss(0.5) > loss("auto") + 1


def test_an_nvme_baseline_ends_with_a_reason_and_tuning_goes_on(rig, tmp_path):
    nvme = {"device": "nvme", "nvme_path": str(tmp_path)}
    candidates = probe(rig, ds({"train_micro_batch_size_per_gpu": 1}, reduce_bucket_size=1e4, offload_optimizer=nvme))
    own = rig.run(candidates, candidates.baseline, purpose="baseline")
    assert (own.state, "only with hardware.nvme_path" in own.reason) == ("crashed", True)
    assert rig.run(candidates, candidates.baseline, min_seconds=0).state == "ok"
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("text", [AUTO, fsdp(fsdp_use_orig_params=True, fsdp_state_dict_type=2)], ids=["new", "FSDP1"])
def test_accelerate_makes_the_measured_plugin_from_the_fsdp_file(text, tmp_path, monkeypatch):
    """Neither accelerate nor Trainer shards on CPU ranks, so this stops short of training."""
    job = job_of(text, ONE, **TWO_NODES)
    knobs = {"engine": "fsdp", "stage": 2, "shard_group_size": 2, **OFFLOAD, **ONE}
    config = baseline_config(job_of(None, knobs, **TWO_NODES), MODEL)
    plugin, env = as_accelerate_launches(downloads(config, job, MODEL)["accelerate_fsdp.yaml"], tmp_path, monkeypatch)
    assert (plugin.fsdp_version, plugin.reshard_after_forward) == (2, False)
    assert (type(plugin.cpu_offload).__name__, plugin.transformer_cls_names_to_wrap) == (
        "CPUOffloadPolicy",
        ["GPT2Block"],
    )
    wanted = launch_for(config, job, MACHINE, MODEL).env
    assert (wanted.pop("OMP_NUM_THREADS"), wanted.pop("ACCELERATE_CPU_AFFINITY")) == ("8", "1")
    assert env.items() >= (wanted | {"ACCELERATE_MIXED_PRECISION": "bf16"}).items() and len(wanted) == 3


def test_every_file_of_a_result_is_served_and_written(start_server, card, tmp_path):
    server = start_server()
    job = gpt2_job(card, max_trials=4, engines=["deepspeed", "fsdp"]) | {"baseline": {"text": AUTO, "config": ONE}}
    job_id = server.client.submit(job).id
    with pytest.raises(Refused, match="no files"):
        server.client.of_job("GET", job_id, "/files/ds_config.json")
    worker = ProtocolWorker(server.client, card, card)
    server.client.request("PUT", worker.path, worker.registration.model_copy(update={"protocol": PROTOCOL}))
    drive(server, worker, job_id)
    write_outputs(server.client, job_id, out := tmp_path / "out")
    assert {path.name for path in out.iterdir()} == set(FILE_NAMES) - {"colossalai_config.json"}
    assert (out / "ds_config.json").read_text() == server.client.best_config(job_id, "deepspeed")
    assert json.loads((out / "ds_config.json").read_text())["steps_per_print"] == 2000
