"""The user's own model and own script, on two real ranks."""

import json
import os
import runpy
import shlex
import shutil

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

from autotune.errors import BadInput
from autotune.facts import Script
from autotune.jobs.parse import parse_job
from autotune.knobs import Config
from autotune.protocol import Assignment
from autotune.spec.command import CHECKPOINTING_FLAGS, flag_value
from autotune.spec.presets import PRESETS
from autotune.spec.text import parse_text
from autotune.trainers.exports import downloads
from autotune.trainers.launch import launch_for
from autotune.trainers.script import script_launch
from autotune_worker.agent import work
from autotune_worker.launch.spec import LaunchSpec
from autotune_worker.runners import runner_class
from autotune_worker.training.group import join
from benchmarks.rig import choose
from tests.conftest import ROOT, tiny_job
from tests.test_engines import CHECKPOINT, in_ranks
from tests.test_search import H100

TRAINER = ["train.py", "--model_config", "config.json", "--seq_len", 32, "--save_steps", 1, "--max_steps", 3]
BARE = ["bare.py", "--deepspeed_config", "{config}"]
BARE_SCRIPT = """
import argparse, deepspeed, torch
parser = deepspeed.add_config_arguments(argparse.ArgumentParser())
parser.add_argument("--batch", type=int)
parser.add_argument("--steps", type=int, default=1000)
arguments = parser.parse_args()
torch.distributed.init_process_group("gloo")
model = torch.nn.Sequential(torch.nn.Linear(16, 64), torch.nn.ReLU(), torch.nn.Linear(64, 1))
engine, *_ = deepspeed.initialize(arguments, model, torch.optim.AdamW(model.parameters()))
try:
    for step in range(arguments.steps):
        loss = engine(torch.randn(arguments.batch or engine.train_micro_batch_size_per_gpu(), 16)).square().mean()
        engine.backward(loss)
        engine.step()
        engine.save_checkpoint("checkpoints")
finally:
    torch.save(model.state_dict(), "last.pt")
"""


@pytest.fixture
def folder(tmp_path):
    for name in ("train.py", "vision.py"):
        shutil.copy(ROOT / "examples" / name, tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(PRESETS["tiny"]))
    (tmp_path / "bare.py").write_text(BARE_SCRIPT)
    return tmp_path


def own_job(folder, training=None, hardware=None, search=None, **model):
    sections = {"training": training or {}, "hardware": hardware or {}, "search": search or {}}
    return parse_job(tiny_job(model={**model, "folder": str(folder)}, **sections))


def files(folder):
    return {path for path in folder.rglob("*") if "__pycache__" not in path.parts}


def test_a_factory_trains_under_every_engine(rig, folder):
    candidates = rig.probe(own_job(folder, {"seq_len": 16, "precision": "bf16"}, factory="vision:tiny"))
    model = candidates.facts.model
    assert (model.traced, model.block_classes, model.blocks) == (True, ("Block",), 2)
    assert model.checkpointed.sample_flops > model.plain.sample_flops
    tried = [("deepspeed", 2, {}), ("deepspeed", 3, CHECKPOINT), ("fsdp", 0, {}), ("fsdp", 3, CHECKPOINT)]
    outcomes = [rig.run(candidates, choose(candidates, e, s, 2, **knobs), min_seconds=0) for e, s, knobs in tried]
    assert [outcome.state for outcome in outcomes] == ["ok"] * 4
    assert [outcome.grad_norm for outcome in outcomes] == pytest.approx([outcomes[0].grad_norm] * 4, rel=0.05)


@pytest.mark.parametrize(("engine", "stage", "knobs"), [("deepspeed", 3, CHECKPOINT), ("fsdp", 0, {})], ids=str)
def test_a_trainer_script_is_timed_and_writes_nothing(rig, folder, engine, stage, knobs):
    before, candidates = files(folder), rig.probe(own_job(folder, command=TRAINER))
    model = candidates.facts.model
    assert (model.traced, model.kind, model.script.trainer, model.script.reads_arguments) == (
        True,
        "causal",
        True,
        True,
    )
    outcome = rig.run(candidates, choose(candidates, engine, stage, 2, **knobs), min_steps=4, min_seconds=0)
    assert (outcome.state, outcome.fidelity, outcome.notes) == ("ok", "measured", ()), outcome.log_tail
    assert len(outcome.step_s) >= 4
    assert ("reduce_scatter" in {each.kind for each in outcome.collectives}) == (stage == 3)
    assert files(folder) == before


@pytest.mark.parametrize("emulate", [None, {"intra_node_gb_per_s": 1}], ids=str)
def test_a_deepspeed_script_is_timed_and_writes_nothing(rig, folder, emulate):
    before, candidates = files(folder), rig.probe(own_job(folder, hardware={"emulate": emulate}, command=BARE))
    assert (candidates.space.checkpointing, candidates.job.search.engines) == ([False], ("deepspeed",))
    outcome = rig.run(candidates, choose(candidates, "deepspeed", 2, 2), min_seconds=0)
    assert (outcome.state, outcome.fidelity) == ("ok", "emulated" if emulate else "measured"), outcome.log_tail
    assert files(folder) == before


@pytest.mark.parametrize(
    ("flags", "words"), [(["--batch", 4], "micro-batches of 4, not 2 of 2"), (["--steps", 4], "ended after 2")]
)
def test_a_script_that_ignores_the_config_or_ends_early_gives_no_figure(rig, folder, flags, words):
    candidates = rig.probe(own_job(folder, command=[*BARE, *flags]))
    outcome = rig.run(candidates, choose(candidates, "deepspeed", 1, 2))
    assert outcome.state == "crashed"
    assert words in outcome.reason


@pytest.mark.parametrize(
    ("model", "field", "words"),
    [
        ({"factory": "nowhere:build"}, "model.factory", "No module named 'nowhere'"),
        ({"factory": "os:getcwd"}, "model.factory", "(model, make_batch, loss)"),
        ({"command": ["missing.py"]}, "model.command", "missing.py, which is not in"),
        ({"command": ["train.py"]}, "model.command", "exited (2) before it called"),
        ({"command": ["bare.py"]}, "model.command", "needs {config}"),
        ({"command": [*TRAINER, "--max_grad_norm=3e-1"]}, "training.gradient_clipping", "max_grad_norm is 0.3"),
    ],
    ids=str,
)
def test_the_probe_says_what_is_wrong_with_the_code(rig, folder, model, field, words):
    job = own_job(folder, hardware={"devices_per_node": 1}, **model)
    error = work.perform(rig.launcher, Assignment(lease="", job_id="", job=job)).error
    assert (error.kind, error.field) == ("bad_input", field)
    assert words in error.message


@pytest.mark.parametrize(
    ("model", "words"),
    [
        ({"command": "train.py --bf16"}, "must be a list"),
        ({"command": ["torchrun", "train.py"]}, "begin with the script"),
        ({"command": ["train.py", "{microbatch}"]}, "did you mean micro_batch"),
        ({"command": ["train.py"], "lora": {"rank": 2}}, "decides that"),
        ({"factory": "models.py"}, "my_pkg.models:build"),
    ],
    ids=str,
)
def test_what_the_job_alone_shows(model, words):
    with pytest.raises(BadInput, match=words):
        parse_job(tiny_job(model=model))


def test_a_command_is_taken_as_it_is_typed():
    job = parse_job(tiny_job(model={"command": ["python", "a.py", "--bf16", True, "--deepspeed", {"config": None}]}))
    assert job.model.command == ("a.py", "--bf16", "true", "--deepspeed", "{config}")
    assert (job.precision, job.search.engines) == ("bf16", ("deepspeed",))
    assert parse_job(job.model_dump(mode="json", exclude_unset=True)) == job


def test_yaml_does_not_reinterpret_a_commands_words():
    data = parse_text("command: [a.py, --save_strategy, no, 1.10, 007, null, {config}]", "job", is_json=False)
    job = parse_job(tiny_job(model=data))
    assert job.model.command == ("a.py", "--save_strategy", "no", "1.10", "007", "null", "{config}")


@given(text=st.text(st.characters(exclude_characters="{}\0", exclude_categories=["Cs"]), max_size=20))
def test_the_launch_command_keeps_each_argument_as_text(text):
    job = parse_job(tiny_job(model={"command": ["a.py", text, "{{input}}", "--deepspeed={config}", "{micro_batch}"]}))
    config = Config(engine="deepspeed", stage=1, micro_batch=2, grad_accum=2)
    launch = script_launch(launch_for(config, job, H100), config, job, Script(trainer=False, reads_arguments=False))
    assert shlex.split(launch.command)[-5:] == ["a.py", text, "{input}", "--deepspeed=ds_config.json", "2"]


def test_a_short_script_gives_the_steps_that_it_has(rig, folder):
    before, candidates = files(folder), rig.probe(own_job(folder, command=[*BARE, "--steps", 12]))
    outcome = rig.run(candidates, choose(candidates, "deepspeed", 1, 2), min_seconds=60)
    assert (outcome.state, len(outcome.step_s) in (3, 4)) == ("ok", True)
    assert files(folder) == before


def test_a_lora_script_is_probed_and_emulated(rig, folder):
    adapted = (
        "__import__('peft').get_peft_model(AutoModelForCausalLM.from_config(config), __import__('peft').LoraConfig())"
    )
    script = folder / "train.py"
    script.write_text(script.read_text().replace("AutoModelForCausalLM.from_config(config)", adapted))
    hardware = {"devices_per_node": 4, "emulate": {"intra_node_gb_per_s": 1}}
    candidates = rig.probe(own_job(folder, hardware=hardware, command=TRAINER))
    model = candidates.facts.model
    assert model.traced and model.trainable_parameters < model.parameters / 10
    outcome = rig.run(candidates, choose(candidates, "deepspeed", 2, 1), min_seconds=0, prove=("evaluation", "saving"))
    assert (outcome.state, outcome.fidelity, outcome.proved) == ("ok", "emulated", ("evaluation", "saving"))


def test_a_large_factory_model_is_built_already_sharded(rig, folder):
    candidates = rig.probe(own_job(folder, {"seq_len": 16}, factory="vision:tiny"))
    job, model = candidates.job, candidates.facts.model
    for engine in ("deepspeed", "fsdp"):
        config = choose(candidates, engine, 3, 2)
        _, norm = in_ranks(rig, "build_sharded", (job, model, config))[0]
        assert norm == pytest.approx(rig.run(candidates, config, min_seconds=0).grad_norm, rel=0.5)


@pytest.mark.parametrize("flag", ["gradient_checkpointing", "activation_checkpointing"])
def test_the_commands_own_values_are_the_baseline_and_the_winner_overrules_them(flag):
    job = tiny_job(model={"command": ["a.py", f"--{flag}", "--per_device_train_batch_size=2"]})
    job = parse_job(job | {"baseline": {"config": {"engine": "deepspeed", "stage": 2}}})
    assert job.baseline.config.items() >= {"activation_checkpointing": True, "micro_batch": 2}.items()
    config = Config(engine="deepspeed", stage=1, micro_batch=4, grad_accum=1)
    launch = script_launch(launch_for(config, job, H100), config, job, Script(trainer=True, reads_arguments=True))
    words = shlex.split(launch.command)
    assert (flag_value(words, flag), flag_value(words, "per_device_train_batch_size")) == ("false", "4")


def test_a_trial_overrules_the_scripts_own_checkpointing(rig, folder):
    script = folder / "train.py"
    telling = "    print('checkpointing is', arguments.gradient_checkpointing, flush=True)\n    config = AutoConfig"
    script.write_text(script.read_text().replace("    config = AutoConfig", telling))
    flag = CHECKPOINTING_FLAGS[hasattr(transformers.TrainingArguments, CHECKPOINTING_FLAGS[1])]
    candidates = rig.probe(own_job(folder, command=[*TRAINER, f"--{flag}"]))
    for on in (False, True):
        assignment = rig.assignment(
            candidates, choose(candidates, "fsdp", 0, 4, activation_checkpointing=on), min_seconds=0
        )
        assert f"checkpointing is {on}" in work.perform(rig.launcher, assignment).log


def train_vision(rank, argument):
    """Runs the launch's plain lines on the factory's own three things. Returns the loss before and after."""
    config, lines, folder = argument
    runner_class(config.engine).prepare(config, rank)
    join(rank)
    os.chdir(folder)
    model, make_batch, loss = runpy.run_path("vision.py")["tiny"]()
    batch = make_batch(config.micro_batch, 16)
    before = loss(model, batch).item()
    names = {"model": model, "batches": [batch] * 12, "learning_rate": 1e-3, "loss_of": loss}
    exec(lines, names)
    return before, names["loss"].item()


@pytest.mark.parametrize(("engine", "stage"), [("deepspeed", 3), ("fsdp", 0), ("fsdp", 3)])
def test_the_plain_lines_train_a_factorys_model(rig, folder, engine, stage):
    candidates = rig.probe(own_job(folder, {"seq_len": 16, "precision": "bf16"}, factory="vision:tiny"))
    job, model, config = candidates.job, candidates.facts.model, choose(candidates, engine, stage, 2, **CHECKPOINT)
    for name, text in downloads(config, job, model).items():
        (folder / name).write_text(text)
    argument = config, launch_for(config, job, rig.machine, model).python, folder
    ending = rig.launcher.run(LaunchSpec("tests.test_own_code:train_vision", argument, ranks=2))
    assert "Traceback" not in ending.log, ending.log
    assert [after < before - 1 for before, after in ending.results] == [True, True]
