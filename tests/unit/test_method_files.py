"""Reads the less usual methods from training files, and refuses what their libraries cannot combine."""

import pytest
import yaml

import autotune
from autotune.jobs.parse import parse_job
from autotune.jobs.training_file import job_of_training_file
from autotune.knobs import NEWER_KNOBS
from autotune.protocol import Registration
from autotune.search.space import families
from autotune.trainers.launch import launch_for
from tests.support.training_files import QWEN, candidates_of, download

AXOLOTL = "base_model: org/model\nbf16: true\n"
QAT = AXOLOTL + "qat: {activation_dtype: int8, weight_dtype: int4}\n"
LIGER = "plugins: [axolotl.integrations.liger.LigerPlugin]\nliger_fused_linear_cross_entropy: true\n"
FACTORY = "model_name_or_path: org/model\nstage: sft\nbf16: true\nper_device_train_batch_size: 2\n"
FULL, FREEZE, OFT = (f"{FACTORY}finetuning_type: {kind}\n" for kind in ("full", "freeze", "oft"))
LAYERWISE = FULL + "use_apollo: true\napollo_layerwise: true\n"


def job_of(text, gpus=None):
    return parse_job(job_of_training_file(text, "a.yaml", gpus))


def plain_job(model=None, training=None, **sections):
    training = {"seq_len": 64, "global_batch": 16} | (training or {})
    return parse_job({"model": {"preset": "tiny"} | (model or {}), "training": training, **sections})


@pytest.mark.parametrize(
    ("text", "section", "expected"),
    [
        (QAT, "model", {"qat": {"scheme": "int8_int4", "group_size": 32, "head": True}}),
        (
            AXOLOTL + LIGER + "qat: {activation_dtype: fp8, weight_dtype: int4, group_size: 64}",
            "model",
            {"qat": {"scheme": "float8_int4", "group_size": 64, "head": False}},
        ),
        (OFT + "lora_target: q_proj\noft_target: all", "model", {"oft": {"block_size": 32, "targets": ["q_proj"]}}),
        (FREEZE, "model", {"train_only": {"blocks": 2, "at": "end"}}),
        (
            FREEZE + "freeze_trainable_layers: -3\nfreeze_trainable_modules: mlp\nfreeze_extra_modules: norm",
            "model",
            {"train_only": {"blocks": 3, "at": "start", "modules": ["mlp"], "train_also": ["norm"]}},
        ),
        (FREEZE + "use_llama_pro: true", "model", {"train_only": {"blocks": 2, "at": "intervals"}}),
        (FREEZE, "training", {"checkpoint_frozen": False}),
        (FULL + "use_asft_loss: true", "training", {"task": "asft"}),
        (FULL + "use_adam_mini: true", "training", {"optimizer": "adam_mini"}),
        (LAYERWISE + "apollo_rank: 8", "training", {"optimizer_rank": 8, "update_in_backward": True}),
    ],
)
def test_a_file_gives_its_method_which_an_earlier_worker_is_spared(text, section, expected):
    job = job_of(text)
    assert job.model_dump(mode="json")[section].items() >= expected.items()
    assert not expected.keys() - {"optimizer"} & plain_job().model_dump(mode="json")[section].keys()
    own = {"model": {}, "training": {}} | {section: expected}
    if "update_in_backward" not in expected:
        assert plain_job(**own, search={"launcher": "llamafactory"}).changed("search", launcher="trainer").newer_field


@pytest.mark.parametrize(
    ("text", "field"),
    [
        (AXOLOTL + "qat: {group_size: 32}", "qat"),
        (QAT + "adapter: lora", "qat"),
        (AXOLOTL + "qat: {weight_dtype: int4, quantize_embedding: true}", "qat.quantize_embedding"),
        (OFT + "oft_rank: 4", "oft_rank"),
        (OFT.replace("sft", "dpo"), "finetuning_type"),
        (FREEZE + "freeze_vision_tower: false", "freeze_vision_tower"),
        (FULL + "use_asft_loss: true\nenable_liger_kernel: true", "use_asft_loss"),
        (FACTORY + "use_asft_loss: true", "use_asft_loss"),
        (LAYERWISE + "apollo_proj: svd", "apollo_proj"),
        (LAYERWISE + "gradient_accumulation_steps: 2", "training.update_in_backward"),
    ],
)
def test_what_no_trial_can_run_is_refused_by_its_key(text, field):
    with pytest.raises(autotune.BadInput) as refused:
        job_of(text)
    assert refused.value.field == field


@pytest.mark.parametrize(
    ("sections", "field"),
    [
        ({"model": {"qat": {}, "lora": {}}}, "model.qat"),
        ({"model": {"qat": {}}, "search": {"launcher": "trl"}}, "model.qat.head"),
        ({"model": {"qat": {"scheme": "nvfp4"}}, "hardware": {"gpu": "H100"}}, "model.qat.scheme"),
        ({"model": {"oft": {}, "lora": {}}}, "model.oft"),
        ({"model": {"oft": {}, "train_only": {}}}, "model.train_only"),
        ({"training": {"checkpoint_frozen": False}}, "training.checkpoint_frozen"),
        ({"training": {"joined_pairs": True}}, "training.joined_pairs"),
        ({"training": {"task": "asft", "chunked_loss": True}}, "training.task"),
        ({"training": {"optimizer": "adam_mini"}, "hardware": {"nodes": 2}}, "training.optimizer"),
        ({"training": {"optimizer": "apollo"}, "search": {"engines": ["deepspeed"]}}, "search.space"),
    ],
)
def test_a_job_is_refused_where_the_libraries_cannot_combine(sections, field):
    with pytest.raises(autotune.BadInput) as refused:
        plain_job(**sections)
    assert refused.value.field == field


def test_mxfp4_runs_under_ddp_only_without_master_weights():
    jobs = (plain_job({"qat": {"scheme": "mxfp4"}}, {"master_weights": each}) for each in ("fp32", "none"))
    assert [("fsdp", 0) in families(job) for job in jobs] == [False, True]


@pytest.mark.parametrize(
    ("packages", "card", "field"),
    [({}, "B200", "model.qat"), ({"torchao": "1"}, "H100", "model.qat.scheme"), ({"torchao": "1"}, "B200", None)],
)
def test_a_worker_needs_the_package_and_the_card(packages, card, field):
    machine = QWEN.machine.model_copy(update={"knobs": tuple(NEWER_KNOBS), "packages": packages, "name": card})
    worker = Registration(name="one", machine=machine, engines=("deepspeed", "fsdp"))
    mismatch = worker.mismatch(plain_job({"qat": {"scheme": "nvfp4"}}))
    assert (mismatch and mismatch.field) == field


@pytest.mark.parametrize(("added", "loss"), [("", None), (LIGER, "liger")])
def test_the_search_keeps_the_loss_that_decides_whether_the_head_is_rounded(tmp_path, added, loss):
    candidates = candidates_of(tmp_path, QAT + added)
    configs = {each for start in candidates.starts for each in candidates.space.neighbours(start.config)}
    assert {each.fused_loss for each in configs} == {loss}


def test_a_script_is_told_to_round_its_layers(tmp_path):
    config = candidates_of(tmp_path, QAT).starts[0].config
    launch = launch_for(config, plain_job({"qat": {"scheme": "int4"}}), QWEN.machine, QWEN.model)
    call = 'fake_quantise(model, "int4", group_size=32, head=True)'
    assert call in launch.calls and call in launch.python


def test_an_update_in_backward_keeps_the_batch_whole_and_starts_no_torchrun(tmp_path):
    candidates = candidates_of(tmp_path, LAYERWISE, 1)
    assert {(each.config.family, each.config.grad_accum) for each in candidates.starts} == {(("fsdp", 0), 1)}
    launch, files = download(candidates, candidates.starts[0].config)
    assert "TORCHRUN" not in launch.command and yaml.safe_load(files["train.yml"])["optim"] == "adamw_torch"
