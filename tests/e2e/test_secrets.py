"""`autotune run` of a file with secrets."""

import json

from autotune.local.outputs import OutputFolder
from autotune.search.reuse.store import FOLDER_VARIABLE, Store
from tests.support.checkpoints import save_checkpoint
from tests.support.commands import USER_ENV, autotune, read_result
from tests.support.jobs import tiny_job, write_job
from tests.support.leaks import FILE, MARK, leaking_files
from tests.support.released import Release


def prepare(folder):
    save_checkpoint(folder / "model")
    (file := folder / "sft.yaml").write_text(FILE + "bf16: false\nuse_cpu: true\n")
    file.chmod(0o600)
    return "run", str(file), "--out", str(folder / "out"), "--max-trials", "1"


def assert_only_tuned_files_hold_secrets(out):
    tuned = {name for name in read_result(out)["files"] if "sft" in name and name.endswith(".yaml")}
    assert tuned and leaking_files(out) == tuned
    for name in tuned:
        assert FILE.partition("pad_token")[0] in (out / name).read_text()
        assert (out / name).stat().st_mode & 0o777 == 0o600


def test_only_the_tuned_file_holds_the_secrets(tmp_path):
    done = autotune(*prepare(tmp_path), env=USER_ENV | {FOLDER_VARIABLE: str(store := tmp_path / "store")})
    assert done.returncode == 0 and MARK not in done.stdout + done.stderr
    assert_only_tuned_files_hold_secrets(tmp_path / "out")
    [record] = store.glob("*/*.json")
    assert not leaking_files(store)

    stored = json.loads(record.read_text())
    stored["job"]["model"]["command"] = ["train.py", "--hub_token", f"{MARK}old"]
    stored["trials"][0]["reason"] = f"refused {MARK}old"
    record.write_text(json.dumps(stored))
    Store(store)
    assert not leaking_files(store) and "AUTOTUNE_SECRET_1" in record.read_text()


def test_the_worker_gets_the_secrets_and_reports_none(tmp_path):
    script = "import os\nsecrets = os.environ['AUTOTUNE_SECRET_1'], os.environ['MY_API_KEY']\nprint(*secrets)\n"
    (tmp_path / "train.py").write_text(f"{script}raise ValueError(f'refused {{secrets}}')\n")
    job = tiny_job(model={"command": ["train.py", "--hub_token", f"{MARK}a"]}, hardware={"devices_per_node": 1})
    env = USER_ENV | {"MY_API_KEY": f"{MARK}b"}
    done = autotune("run", write_job(tmp_path, job), "--out", out := tmp_path / "out", env=env)
    assert "refused ('***', '***')" in read_result(out)["error"]["message"]
    assert not leaking_files(out) and MARK not in done.stdout + done.stderr


def test_a_folder_that_a_release_wrote_is_masked_when_it_is_run_again(tmp_path):
    (code := tmp_path / "release").mkdir()
    words, out = prepare(tmp_path), tmp_path / "out"
    Release("63e8109", code).run("-m", "autotune", *words)
    job_id = read_result(out)["id"]
    assert {"result.json", "report.html"} <= leaking_files(out)
    with OutputFolder(out).claim((), (), fresh=False):
        assert all(name.endswith((".yaml", ".db")) for name in leaking_files(out))
    assert autotune(*words).returncode == 0 and read_result(out)["id"] == job_id
    assert_only_tuned_files_hold_secrets(out)
