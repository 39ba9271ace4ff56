"""Offload on real ranks: the drive, the host's memory and its cores."""

import itertools
import os
import subprocess
import sys
from pathlib import Path

import pytest

from autotune.engines.deepspeed.offload import sub_groups
from autotune.jobs.parse import parse_job
from autotune_worker.agent import work
from autotune_worker.agent.failures import trial_finding
from autotune_worker.launch import monitor
from autotune_worker.launch.spec import LaunchSpec
from autotune_worker.node import swap
from benchmarks.rig import choose
from tests.conftest import autotune, tiny_job, unavailable, write_job
from tests.test_check import MICRO, ds
from tests.test_engines import CHECKPOINT, OFFLOAD, SMALL, in_ranks, probe
from tests.test_own_code import TRAINER, folder  # noqa: F401
from tests.test_run import read_result, train_with
from tests.test_worker import ended

ASKED = {"offload_optimizer": True, "offload_ratio": [1, 0.5], "cpu_threads": [1, 2]}
ON_DRIVE = {**OFFLOAD, "nvme_optimizer": True, "nvme_param": True}
PINNED = {"engines": "deepspeed", "max_trials": 1, "space": {"stage": 3, "micro_batch": 2, **ON_DRIVE}}
# DeepSpeed keeps a tensor of under a megabyte in memory.
WIDE = {"config": {"model_type": "llama", **SMALL, "hidden_size": 512, "intermediate_size": 1100}}


@pytest.fixture
def drive(tmp_path):
    if not Path("/usr/include/libaio.h").exists():
        unavailable("libaio-dev is not installed")
    (tmp_path / "drive").mkdir()
    return tmp_path / "drive"


def on_drive(rig, drive, hardware=(), **sections):
    return probe(rig, hardware=dict(hardware, nvme_path=str(drive)), search={"space": ASKED}, **sections)


@pytest.mark.parametrize(
    "knobs",
    [
        {"offload_optimizer": True, "nvme_optimizer": True, "sub_group_size": 500_000},
        {**OFFLOAD, "nvme_param": True, "leaf_blocks": False, "param_persistence_threshold": 0},
        {**ON_DRIVE, **CHECKPOINT, "param_persistence_threshold": 0},
    ],
    ids=["optimizer", "parameters", "both"],
)
def test_state_on_a_drive_trains_the_same_and_leaves_nothing(rig, drive, knobs):
    candidates = on_drive(rig, drive, model=WIDE)
    config, plan = choose(candidates, "deepspeed", 3, 2, **knobs), {"min_seconds": 0, "min_steps": 3}
    in_memory = config.model_copy(update={"nvme_optimizer": False, "nvme_param": False})
    most = [0]

    def note_size():
        most[0] = max(most[0], sum(path.stat().st_size for path in drive.rglob("*.swp")))

    outcome = work.perform(rig.launcher, rig.assignment(candidates, config, **plan), note_size).outcome
    assert (outcome.state, list(drive.iterdir())) == ("ok", [])
    assert outcome.grad_norm == pytest.approx(rig.run(candidates, in_memory, **plan).grad_norm, rel=1e-5)
    assert 0.4 < most[0] / 2**30 / candidates[config].memory.nvme_gib < 1.05


@pytest.mark.parametrize(
    ("leaf_blocks", "max_reuse_distance", "param_persistence_threshold"),
    [(True, 3 * 10**7, 0), (False, 3 * 10**7, 0), (False, 0, 10**8)],
)
def test_a_deep_model_on_a_drive_has_a_buffer_for_all_that_stays_gathered(
    rig, drive, leaf_blocks, max_reuse_distance, param_persistence_threshold
):
    shape = {"model_type": "gpt2", "n_layer": 12, "n_embd": 512, "n_head": 4, "vocab_size": 2048}
    candidates = on_drive(rig, drive, model={"config": shape}, hardware={"devices_per_node": 1})
    knobs = {"max_reuse_distance": max_reuse_distance, "param_persistence_threshold": param_persistence_threshold}
    config = choose(candidates, "deepspeed", 3, 2, **OFFLOAD, nvme_param=True, leaf_blocks=leaf_blocks, **knobs)
    assert rig.run(candidates, config, min_seconds=0).state == "ok"


def test_a_trial_that_is_killed_leaves_nothing_on_the_drive(rig, drive):
    candidates = on_drive(rig, drive, model=WIDE)
    assignment = rig.assignment(candidates, choose(candidates, "deepspeed", 3, 2, **ON_DRIVE), min_seconds=100)
    assert work.perform(rig.launcher, assignment, lambda: any(drive.rglob("*.swp"))).handed_back
    assert list(drive.iterdir()) == []


def test_a_drive_that_is_too_small_is_named_before_anything_is_written(rig, drive):
    candidates = on_drive(rig, drive)
    outcome = rig.run(candidates, choose(candidates, "deepspeed", 3, 2, **ON_DRIVE), nvme_gib=10**6)
    assert (outcome.state, "GiB under hardware.nvme_path" in outcome.reason) == ("crashed", True)


def test_what_a_killed_worker_left_is_swept_and_nothing_else(drive):
    code = "import os, sys, pathlib; from autotune_worker.node.swap import swap_folder as s\n"
    code += "with s(pathlib.Path(sys.argv[1])) as folder: (folder / 'a.swp').touch(); os._exit(0)"
    subprocess.run([sys.executable, "-c", code, drive], check=True)
    [left] = drive.iterdir()
    (drive / "data").mkdir()
    with swap.swap_folder(drive) as one, swap.swap_folder(drive) as two:
        assert set(drive.iterdir()) == {one, two, drive / "data"} and not left.exists()
    assert list(drive.iterdir()) == [drive / "data"]


def test_a_worker_offloads_only_under_the_folders_that_it_allows(rig, start_server, start_worker, drive, tmp_path):
    # Compiling would outlast the wait below.
    candidates = on_drive(rig, drive)
    rig.run(candidates, choose(candidates, "deepspeed", 3, 2, **ON_DRIVE), min_seconds=0)
    server = start_server()
    (drive / "out").symlink_to(tmp_path)
    paths = (f"{drive}2", drive / "out", drive / "absent", drive)
    jobs = [server.client.submit(tiny_job(hardware={"nvme_path": str(p)}, search=PINNED)).id for p in paths]
    start_worker(server, f"--allow-nvme={drive}")
    for job_id, words in zip(jobs[1:3], ("leads outside", "not a folder"), strict=True):
        error = ended(server, job_id).error
        assert (error.kind, error.field, words in error.message) == ("bad_input", "hardware.nvme_path", True)
    assert ended(server, jobs[3]).best.config.on_nvme
    assert f"--allow-nvme {drive}2" in server.client.job(jobs[0]).waiting_for
    assert list(drive.iterdir()) == [drive / "out"]


def test_trainer_trains_with_a_download_that_offloads_to_the_drive(drive, tmp_path):
    job, out = tiny_job(model=WIDE, hardware={"nvme_path": str(drive)}, search=PINNED), tmp_path / "out"
    done = autotune("run", write_job(tmp_path, job), "--out", out)
    assert (done.returncode, list(drive.iterdir())) == (0, []), done.stderr
    summary = train_with(out, read_result(out)["launch"], WIDE["config"], 32, steps=8)
    assert summary["losses"][-1] < summary["losses"][0]
    assert any(drive.rglob("*.swp"))


def test_a_script_offloads_to_the_trial_s_folder_and_not_to_the_file_s_own(rig, drive, folder):  # noqa: F811
    nvme = {"device": "nvme", "nvme_path": str(folder / "theirs")}
    baseline = {"text": ds({MICRO: 2}, reduce_bucket_size=1e4, offload_optimizer=nvme)}
    model = {"command": TRAINER, "folder": str(folder)}
    job = parse_job(tiny_job(model=model, hardware={"nvme_path": str(drive)}, baseline=baseline))
    candidates = rig.probe(job)
    assert candidates.baseline.nvme_optimizer
    assert rig.run(candidates, candidates.baseline, purpose="baseline", min_seconds=0).state == "ok"
    assert (list(drive.iterdir()), (folder / "theirs").exists()) == ([], False)


@pytest.mark.parametrize("ratio", [0.3, 0.5, 0.8])
def test_the_estimate_knows_what_a_ratio_leaves_on_the_device(rig, ratio):
    deep = {"config": {"model_type": "llama", **SMALL, "num_hidden_layers": 24}}
    candidates = probe(rig, model=deep, search={"space": ASKED})
    job, model = candidates.job, candidates.facts.model
    config = choose(candidates, "deepspeed", 3, 2, offload_optimizer=True, offload_ratio=ratio, sub_group_size=20_000)
    sizes, read = in_ranks(rig, "zero3_sub_groups", (job, model, config))[0]
    expected = sub_groups(config, job, model)
    assert read == ratio
    assert sum(sizes[: int((1 - ratio) * len(sizes))]) == pytest.approx(expected.on_device, abs=1.5 * expected.elements)


def test_the_optimizer_gets_the_threads_that_the_config_names(rig):
    candidates = probe(rig, hardware={"devices_per_node": 1}, search={"space": ASKED})
    for threads in (1, 2):
        config = choose(candidates, "deepspeed", 2, 2, offload_optimizer=True, cpu_threads=threads)
        order = work._trial_spec(assignment := rig.assignment(candidates, config), assignment.plan, rig.machine)
        task = LaunchSpec("tests.rank_tasks:host_adam_threads", config, threads=order.threads)
        assert rig.launcher.run(task).results == [threads]


@pytest.mark.parametrize(("free_gib", "state"), [(0.5, "host_out_of_memory"), (100, None)], ids=["theirs", "another's"])
def test_the_ranks_die_when_the_node_runs_short_and_whose_doing_it_was_counts(rig, monkeypatch, free_gib, state):
    candidates = probe(rig)
    assignment = rig.assignment(candidates, choose(candidates, "fsdp", 0, 4), min_steps=10**6)
    order = work._trial_spec(assignment, assignment.plan, rig.machine)
    # The node's memory is reported gone once the ranks hold some of it.
    looks = itertools.chain([free_gib] * 50, itertools.repeat(0))
    monkeypatch.setattr(monitor, "_node_free_gib", lambda: next(looks))
    finding = trial_finding(rig.launcher.run(order), order, assignment.plan)
    assert (finding.outcome and finding.outcome.state, "other programs" in (finding.fault or "")) == (state, not state)


def test_a_rank_is_the_kernel_s_first_choice_when_memory_runs_out(rig):
    assert in_ranks(rig, "oom_score_adj", None) == [1000, 1000]


def test_ranks_that_share_a_core_report_waiting_for_it(rig):
    candidates = probe(rig, model={"preset": "small"})
    assignment = rig.assignment(candidates, choose(candidates, "fsdp", 0, 4))
    core = min(os.sched_getaffinity(0))
    crowded = in_ranks(rig, "trial_on_one_core", (assignment, core))
    assert all(0.3 < outcome.core_wait < 1 for outcome in crowded)
