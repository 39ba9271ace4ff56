"""An output folder and a worker of each released version, with today's code."""

import json

import pytest

from benchmarks.service import wait_until
from tests.support.api import ended
from tests.support.commands import autotune, read_result
from tests.support.jobs import tiny_job, write_job
from tests.support.released import RELEASES, Release

JOB = tiny_job(hardware={"devices_per_node": 1}, search={"max_trials": 1, "engines": "deepspeed"})


@pytest.fixture(scope="module", params=RELEASES)
def release(request, tmp_path_factory):
    return Release(request.param, tmp_path_factory.mktemp("release"))


def test_a_released_folder_keeps_its_winner_and_the_user_s_edit(release, tmp_path):
    job, out = write_job(tmp_path, JOB), tmp_path / "out"
    release.run("-m", "autotune", "run", job, "--out", out)
    before, download = read_result(out), (out / "ds_config.json").read_text()
    (out / "ds_config.json").write_text(edited := json.dumps(json.loads(download) | {"steps_per_print": 7}))

    done = autotune("run", job, "--out", out)
    assert (done.returncode, "ds_config.yours-1.json" in done.stderr) == (0, True), done.stderr
    after = read_result(out)
    assert [after[key] for key in ("id", "best", "trials")] == [before[key] for key in ("id", "best", "trials")]
    assert after["launch"].items() >= before["launch"].items()
    assert ((out / "ds_config.json").read_text(), (out / "ds_config.yours-1.json").read_text()) == (download, edited)
    assert len(list(out.glob("*.yours-*"))) == 1


def test_a_released_worker_runs_today_s_jobs_but_no_newer_knob(release, start_server):
    server = start_server()
    newer = server.client.submit(JOB | {"search": {"space": {"expandable_segments": True}}}).id
    plain = server.client.submit(JOB).id
    worker = release.start("-m", "autotune_worker", f"--server={server.url}", "--device=cpu")
    try:
        assert ended(server, plain).best.fidelity == "measured"
        assert "upgrade that worker" in wait_until(lambda: server.client.job(newer).waiting_for)
        assert server.client.job(newer).state == "queued"
    finally:
        worker.kill()
        worker.wait()
