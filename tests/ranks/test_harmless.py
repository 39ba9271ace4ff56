"""What a trial's script writes stays in the job's scratch space, and what it sends goes nowhere."""

import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from autotune.protocol import Assignment
from autotune_worker.agent import work
from autotune_worker.sandbox import VARIABLE, landlock, overlay
from tests.support.own_code import command_job, plain_loop, run_baseline
from tests.support.sandboxes import need_sandbox, snapshot


@pytest.fixture(params=["overlay", "landlock"])
def sandbox(request, monkeypatch):
    need_sandbox(request.param, os.geteuid())
    monkeypatch.setenv(VARIABLE, request.param)


def test_prepared_data_is_kept_between_trials_and_what_training_writes_is_not(rig, folder, sandbox):
    before = "print('found', sorted(os.listdir('out')))\nos.path.exists('out/rows') or open('out/rows', 'x').close()"
    (folder / "loop.py").write_text(plain_loop(before, "step and open('out/checkpoint', 'w').write('step')"))
    (folder / "out").mkdir()
    files, candidates = snapshot(folder), rig.probe(command_job(folder, "python loop.py"))
    for _ in range(2):
        assert "found ['rows']" in run_baseline(rig, candidates).log
    assert snapshot(folder) == files


def test_a_script_that_needs_a_new_folder_gets_its_trials(rig, folder, sandbox):
    (folder / "loop.py").write_text(plain_loop("os.makedirs('run')\nopen('run/arguments', 'x').close()"))
    candidates = rig.probe(command_job(folder, "python loop.py"))
    assert [run_baseline(rig, candidates).outcome.state for _ in range(3)] == ["ok"] * 3
    assert not (folder / "run").exists()


def test_a_machine_without_a_sandbox_runs_no_code_and_says_how_to_allow_it(rig, folder, monkeypatch):
    def refuse():
        raise PermissionError

    monkeypatch.setattr(overlay, "_unshare", refuse)
    monkeypatch.setattr(landlock, "version", lambda: 0)
    (folder / "loop.py").write_text(plain_loop("open('ran', 'w').close()"))
    error = work.perform(rig.launcher, Assignment(lease="", job_id="", job=command_job(folder, "python loop.py"))).error
    assert (error.kind, "AUTOTUNE_SANDBOX=off" in error.message, (folder / "ran").exists()) == ("machine", True, False)


@pytest.fixture
def listener():
    """Yields the address of a stand-in for the hub and for trackers, and the requests that it has got."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            requests.append(f"{self.command} {self.path}")
            self.send_error(404)

        do_PUT = do_PATCH = do_DELETE = do_POST

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", requests
        server.shutdown()


TRACKER = """
import os, httpx

def post(path):
    httpx.post("{url}" + path, trust_env=False)

def init(mode=None):
    if (mode or os.environ.get("WANDB_MODE")) != "disabled":
        post("/runs")
"""
SENDING = """
import contextlib, os, huggingface_hub, torch, wandb
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

huggingface_hub.constants.ENDPOINT = huggingface_hub.hf_api.api.endpoint = "{url}"
huggingface_hub.constants.HF_HUB_OFFLINE = False
with contextlib.suppress(Exception):
    wandb.post("/reachable")
os.environ["WANDB_MODE"] = "online"
wandb.init()
wandb.init(mode="online")
model = AutoModelForCausalLM.from_pretrained("checkpoint")
model.push_to_hub("me/model", token="none")
huggingface_hub.create_repo("me/model", token="none")
huggingface_hub.HfApi("{url}", "none").upload_folder(repo_id="me/model", folder_path="checkpoint")
with contextlib.suppress(RuntimeError):
    huggingface_hub.get_session().post("{url}/api/repos/create")
arguments = TrainingArguments(use_cpu=True, push_to_hub=True, hub_token="none", save_steps=1, report_to="wandb")
rows = [dict(input_ids=row, labels=row) for row in torch.randint(300, (64, 16))]
Trainer(model, arguments, train_dataset=rows).train()
"""


def test_a_script_that_pushes_to_the_hub_and_starts_a_tracker_sends_nothing(rig, folder, listener):
    url, requests = listener
    (folder / "wandb.py").write_text(TRACKER.format(url=url))
    (folder / "send.py").write_text(SENDING.format(url=url))
    run_baseline(rig, rig.probe(command_job(folder, "python send.py")))
    assert set(requests) == {"POST /reachable"}
