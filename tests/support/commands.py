"""Runs the project's commands, and the commands that a result gives, as a user would."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from autotune_worker.launch.launcher import _operator_cache
from autotune_worker.node import machine
from benchmarks.service import ADMIN_TOKEN, free_port

ROOT = Path(__file__).parents[2]
# A Launcher changes this process's environment; commands under test get the user's.
USER_ENV = {name: value for name, value in os.environ.items() if not name.startswith("AUTOTUNE_")}
USER_ENV["PATH"] = f"{Path(sys.executable).parent}:{USER_ENV['PATH']}"


def command(*arguments):
    return [sys.executable, "-m", "autotune", *map(str, arguments)]


def autotune(*arguments, server=None, token=ADMIN_TOKEN):
    env = USER_ENV | ({"AUTOTUNE_SERVER": server.url, "AUTOTUNE_TOKEN": token} if server else {})
    done = subprocess.run(command(*arguments), capture_output=True, text=True, env=env, timeout=600)
    assert "Traceback" not in done.stderr, done.stderr
    return done


def read_result(out):
    return json.loads((out / "result.json").read_text())


def train_with(out, launch, model_config, seq_len, steps=4):
    """Runs the launch command itself, with an ordinary Trainer script as train.py."""
    shutil.copy(ROOT / "examples" / "train.py", out)
    (out / "config.json").write_text(json.dumps(model_config))
    own = f"--model_config config.json --seq_len {seq_len} --max_steps {steps} --logging_steps 1 --save_strategy no"
    # Operators that a trial has compiled take minutes to compile again.
    operators = _operator_cache(machine.describe(machine.default_device()))
    env = USER_ENV | {"PET_MASTER_PORT": str(free_port()), "TORCH_EXTENSIONS_DIR": str(operators)}
    words = ["env", *shlex.split(f"{launch['command']} {own} --learning_rate 1e-3")]
    done = subprocess.run(words, cwd=out, env=env, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(next(line for line in done.stdout.splitlines() if line.startswith('{"steps"')))
