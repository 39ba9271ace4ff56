"""Databases and client programs of released versions, against today's server."""

import json
import sqlite3
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from autotune.client import Client
from autotune.knobs import NEWER_KNOBS
from autotune.protocol import Finding
from autotune.spec import Budget
from autotune.trial import Outcome
from benchmarks.service import ADMIN_TOKEN, ProtocolWorker, gpt2_job, wait_until
from tests.support.api import drive, finished, recorded
from tests.support.commands import run
from tests.support.config_files import AUTO
from tests.support.released import RELEASES, Release, ReleasedServer

PROGRAM = """
import json, sys, time
from autotune.client import Client, Refused, Unreachable
from autotune.errors import BadInput, Failure
from autotune.facts import Machine
from autotune.knobs import Config
from autotune.links import Links
from autotune.protocol import ENDED, JobDetail, JobError, JobStatus, WorkerStatus
from autotune.result import Change, Environment, Finalist, Launch, Result
from autotune.spec import BatchRange, Budget, Job, parse_job, read_document
from autotune.spec.job import Baseline, Hardware, Listed, Search
from autotune.trial import Collective, Outcome, Split, Trial

client, job = Client(sys.argv[1], sys.argv[2], patience_s=1), json.loads(sys.argv[3])
job_id = client.submit(parse_job(job).model_dump(mode="json", exclude_unset=True), idempotency_key=None).id
while client.job(job_id).state not in ENDED:
    time.sleep(0.05)
result = client.result(job_id)
assert isinstance(result, Result) and isinstance(result.best.config, Config) and result.best in client.trials(job_id)
assert client.job(job_id).job.search.space.values("stage") == (2,) and client.jobs(limit=1)[0].id == job_id
assert all(isinstance(each, WorkerStatus) for each in client.workers())
try:
    client.cancel(job_id)
except Refused as error:
    config = result.best.config
    print(error.status, config.method, config.on_nvme, json.loads(client.best_config(job_id))["train_batch_size"])
"""


@pytest.fixture(scope="module", params=RELEASES)
def release(request, tmp_path_factory):
    return Release(request.param, tmp_path_factory.mktemp("release"))


def answer(client, job_id):
    """What must not change: the trials, the winners, how to launch them, and their files."""
    result = client.result(job_id)
    launches = {name: (each.trainer_arguments, each.env) for name, each in result.launch_by_engine.items()}
    names = [name for each in result.launch_by_engine.values() for name in each.files]
    texts = {name: client.of_job("GET", job_id, f"/files/{name}").text for name in names}
    files = {name: json.loads(text) if name.endswith(".json") else text for name, text in texts.items()}
    job = client.of_job("GET", job_id).json()
    return job, result.trials, result.best, result.best_by_engine, result.speedup, launches, files


def test_a_released_database_opens_whole_and_its_jobs_go_on(release, new_database, start_server, tmp_path):
    folder, database = tmp_path / "data", new_database()
    own = {"baseline": {"text": AUTO, "config": {"micro_batch": 1}}}
    job = gpt2_job("x", max_trials=5, engines=["deepspeed", "fsdp"]) | own
    with ReleasedServer(release, folder, database) as old:
        done, worker = old.client.submit(job, "key").id, ProtocolWorker(old.client, "w", "x")
        drive(old, worker, done)
        before = answer(old.client, done)
        token = old.client.request("POST", "/tokens", {"name": "team"}).json()["token"]
        running = old.client.submit(gpt2_job("x", max_trials=3)).id
        worker.report(worker.next_trial())
        first = old.client.trials(running)[0]

    server = start_server(database, folder=folder)
    assert answer(Client(server.url, token), done) == before and len(before[-1]) == 4
    assert server.client.submit(job, "key").id == done
    worker = ProtocolWorker(server.client, "w", "x", knobs=tuple(NEWER_KNOBS))
    result = drive(server, worker, running)
    assert (result.state, result.trials[0]) == ("finished", first)
    server.client.resume(done, Budget(max_trials=7))
    assert len(drive(server, worker, done).trials) > len(before[1])
    assert recorded(server, done) == finished(server, done)


@pytest.mark.parametrize("libraries", ["released", "today's"])
def test_a_program_written_for_a_release_still_works(release, server, card, libraries):
    job = gpt2_job(card, max_trials=2, engines="deepspeed", space={"stage": 2})
    worker, known = ProtocolWorker(server.client, card, card, knobs=tuple(NEWER_KNOBS)), server.client.jobs(1)
    words = ["-c", PROGRAM, server.url, ADMIN_TOKEN, json.dumps(job)]
    with ThreadPoolExecutor(1) as pool:
        if libraries == "released":
            printed = pool.submit(release.run, *words)
        else:
            printed = pool.submit(lambda: run([sys.executable, *words], training=False).stdout)
        wait_until(lambda: printed.done() or server.client.jobs(1) != known)
        drive(server, worker, server.client.jobs(1)[0].id)
        assert printed.result() == "409 ZeRO-2 False 32\n"


def test_a_worker_is_never_given_a_knob_that_it_would_ignore(server, card):
    old = ProtocolWorker(server.client, f"{card}-old", card)
    listed = server.client.submit(gpt2_job(card, space={"expandable_segments": True})).id
    assert old.claim() is None
    assert "search.space.expandable_segments needs a newer Autotune" in server.client.job(listed).waiting_for
    server.client.cancel(listed)

    # Here the search itself turns to the knob, since the one config that it may try has run out of memory.
    pinned = {"stage": 0, "micro_batch": 32, "activation_checkpointing": False}
    job_id = server.client.submit(gpt2_job(card, engines="deepspeed", space=pinned, kernels=False)).id
    new = ProtocolWorker(server.client, f"{card}-new", card, knobs=tuple(NEWER_KNOBS))
    new.report(wait_until(new.claim))
    old.report(old.next_trial(), Finding(outcome=Outcome(state="out_of_memory")))
    assert wait_until(lambda: server.client.trials(job_id)[1:])[0].config.expandable_segments
    server.client.request("DELETE", new.path)
    old.heartbeat()
    assert old.claim() is None
    assert "would ignore expandable_segments" in server.client.job(job_id).waiting_for
    server.client.request("DELETE", old.path)


def test_an_earlier_worker_gets_no_job_with_a_field_that_it_would_refuse(server, card):
    old, job = ProtocolWorker(server.client, f"{card}-old", card), gpt2_job(card)
    job_id = server.client.submit(job | {"training": job["training"] | {"task": "dpo"}}).id
    assert old.claim() is None
    assert "training.task needs a newer Autotune" in server.client.job(job_id).waiting_for
    server.client.request("DELETE", old.path)


def test_an_ended_job_s_result_is_stored_until_it_is_resumed(start_server):
    server = start_server()
    job_id, worker = server.client.submit(gpt2_job("x", max_trials=3)).id, ProtocolWorker(server.client, "w", "x")
    result = drive(server, worker, job_id)
    loser = min(result.trials, key=lambda trial: trial.speed)
    assert loser.config != result.best.config
    # A later release that ranks the same trials differently would see something like this.
    with sqlite3.connect(server.folder / "autotune.db", timeout=30) as database:
        change = "UPDATE trials SET outcome = json_set(outcome, '$.tokens_per_s', 1e9) WHERE plan ->> 'config' = ?"
        assert database.execute(change, [loser.config.model_dump_json()]).rowcount
    assert server.client.result(job_id) == result
    assert server.client.best_config(job_id) == result.files[result.launch.file]

    server.client.resume(job_id, Budget(max_trials=4))
    assert drive(server, worker, job_id).best.config == loser.config
    cancelled = server.client.submit(gpt2_job("y")).id
    server.client.cancel(cancelled)
    stored = "SELECT result ->> 'state' FROM jobs WHERE id = ?"
    assert wait_until(lambda: database.execute(stored, [cancelled]).fetchone()[0]) == "cancelled"
