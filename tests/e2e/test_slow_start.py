"""A library whose import makes forked processes useless, as one that starts CUDA does."""

import subprocess

from tests.support.commands import USER_ENV, command, read_result
from tests.support.jobs import tiny_job, write_job

SPOILER = """
import os, sys
if any("forkserver" in word for word in sys.orig_argv):
    os._exit(1)
"""


def test_ranks_are_spawned_and_one_line_says_why(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(SPOILER)
    job = tiny_job(hardware={"devices_per_node": 1}, search={"max_trials": 1, "engines": "fsdp"})
    env = USER_ENV | {"PYTHONPATH": f"{tmp_path}:{USER_ENV.get('PYTHONPATH', '')}"}
    words = command("run", write_job(tmp_path, job), "--out", tmp_path / "out")
    done = subprocess.run(words, env=env, capture_output=True, text=True)
    assert (done.returncode, "Traceback" in done.stderr) == (0, False), done.stderr
    assert (done.stdout + done.stderr).count("forked ranks do not work here") == 1
    assert read_result(tmp_path / "out")["best"]["fidelity"] == "measured"
