"""A shell script gives up its training command, and changes nothing."""

import os
import subprocess
import sys

import pytest

from autotune.errors import BadInput
from autotune_worker.shell_script import training_command
from tests.support.sandboxes import need_sandbox

pytestmark = pytest.mark.slow
USUAL = """#!/bin/bash
set -euo pipefail
cd "$(dirname "$0")"
export PATH=/usr/bin:$PATH NOTE="two words"
SIZE=${1:-4}
FLAGS=(--batch "$((SIZE * 2))" --name "it's $(python -c 'print(6 * 7)')")
rm -rf data; mkdir -p runs
python prepare.py
OMP_NUM_THREADS=3 nohup torchrun --nproc_per_node "$(echo 0,1 | tr , '\\n' | wc -l)" \\
    train.py "${FLAGS[@]}" 2>&1 | tee runs/new.log
python upload.py
"""


def expanded(folder, monkeypatch, text, *arguments):
    (folder / "run.sh").write_text(text)
    monkeypatch.chdir(folder)
    return training_command(["run.sh", *arguments])


@pytest.mark.parametrize("sandbox", ["overlay", "landlock"])
def test_a_usual_script_gives_its_launcher_with_its_variables(tmp_path, monkeypatch, sandbox):
    need_sandbox(sandbox, os.geteuid())
    monkeypatch.setenv("AUTOTUNE_SANDBOX", sandbox)
    (tmp_path / "data").write_text("rows")
    words = expanded(tmp_path, monkeypatch, USUAL, "8")
    assert sorted(words[:2]) == ["NOTE=two words", "OMP_NUM_THREADS=3"]
    assert words[2:] == ["torchrun", "--nproc_per_node", "2", "train.py", "--batch", "16", "--name", "it's 42"]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["data", "run.sh"]


@pytest.mark.parametrize("line", ["exec python", "env python", sys.executable, "bash -c 'python \"$@\"' inner"])
def test_the_last_python_script_is_found_however_it_is_started(tmp_path, monkeypatch, line):
    (tmp_path / "train.log").write_text("last week")
    words = expanded(tmp_path, monkeypatch, f"python prepare.py\n{line} train.py --x '' > train.log\n")
    assert words[1:] == ["train.py", "--x", ""] and (tmp_path / "train.log").read_text() == "last week"


def test_other_programs_do_not_run(tmp_path, monkeypatch):
    with subprocess.Popen(["sleep", "60"]) as other:
        try:
            expanded(tmp_path, monkeypatch, f"pkill -F <(echo {other.pid})\nkill {other.pid}\npython train.py\n")
            assert other.poll() is None
        finally:
            other.kill()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("echo done", "as far as a launcher or a training script; it ended with: done"),
        ("set -u\npython prepare.py\npython train.py $MODEL", "MODEL: unbound variable"),
        ("srun torchrun train.py", "through srun"),
        ("cd /\npython train.py", "trains in /; run Autotune in that folder"),
    ],
)
def test_a_script_that_cannot_be_followed_says_why(tmp_path, monkeypatch, text, cause):
    with pytest.raises(BadInput, match=cause):
        expanded(tmp_path, monkeypatch, text)
