"""Launch trials of loops without Trainer, with the edits that `autotune launch` makes to them."""

import pytest

from autotune.proof import compare
from autotune.trainers.rendering import render
from tests.support.loops import LOOPS, slow_loop
from tests.support.own_code import command_job, plain_loop, run_baseline


def probe(rig, folder, script, **search):
    (folder / "loop.py").write_text(script)
    return rig.probe(command_job(folder, "python loop.py").changed("search", **search))


@pytest.mark.parametrize("kind", LOOPS)
def test_loader_workers_take_the_same_samples_and_need_the_launch(rig, tmp_path, kind):
    candidates = probe(rig, tmp_path, slow_loop(kind))
    facts, workers = candidates.facts, candidates.space.choices["fsdp"]["dataloader_workers"][0]
    config = candidates.baseline.model_copy(update={"dataloader_workers": workers})
    own, other = run_baseline(rig, candidates).outcome, rig.run(candidates, config, min_seconds=0)
    differences = compare(own.fingerprint, other.fingerprint)
    assert {"samples", "gradient norm", "update"} <= {each.check for each in differences}
    assert not [each for each in differences if each.reason] and workers > 0
    assert render(config, candidates.job, facts.machine, facts.model).launch.edits.loop.rows == 400
    assert not render(candidates.baseline, candidates.job, facts.machine, facts.model).launch.edits


def test_without_edits_a_loop_keeps_its_loader(rig, tmp_path):
    assert "dataloader_workers" not in probe(rig, tmp_path, slow_loop("torch"), edits=False).space.choices["fsdp"]


def test_a_loop_that_compiles_its_model_is_read_as_such(rig, tmp_path):
    script = plain_loop("").replace("optimizer = ", "model = torch.compile(model)\noptimizer = ")
    assert probe(rig, tmp_path, script).facts.model.script.compiles_itself


def test_a_loop_may_call_its_own_tracker(rig, tmp_path):
    before = "import accelerate\naccelerator = accelerate.Accelerator(log_with='tensorboard', project_dir='logs')"
    script = plain_loop(before, "accelerator.get_tracker('tensorboard', unwrap=True).add_images('rows', rows)")
    assert run_baseline(rig, probe(rig, tmp_path, script)).outcome.tokens_per_s
