"""Makes the job of a training command, from a first look at what its script does."""

import json
from pathlib import Path
from typing import Any

from autotune.configs.paths import get, put
from autotune.configs.settings import UserFile
from autotune.engines.deepspeed.command import job_of, names_file
from autotune.errors import BadInput
from autotune.facts import Script
from autotune.jobs.loading import read_user_file
from autotune.jobs.typed_command import TypedCommand
from autotune.local.probe import ask_worker
from autotune.spec.command import PLACEHOLDER, without_flag
from autotune.trainers.frameworks.settings import read_training
from autotune.trainers.reading import read

_ENGINE_ARGUMENTS = ("deepspeed", "fsdp", "fsdp_config")


def _read(path: Path) -> UserFile:
    return read(read_user_file(path, "command")[0], str(path))


def script_job(
    typed: TypedCommand, seq_len: int | None, devices: int | None, global_batch: int | None, timeout_s: float
) -> dict[str, Any]:
    theirs = _read(Path(name)) if (name := typed.accelerate_file) else None
    ranks = devices or typed.ranks or (theirs and theirs.settings.ranks) or 1
    if names_file(typed.words) and seq_len:
        return job_of(typed.words, seq_len, ranks, global_batch, _read)
    words = [PLACEHOLDER.sub(r"{\g<0>}", word) for word in typed.words]
    model: dict[str, Any] = {"command": words, "folder": str(Path.cwd())}
    first_look = {"model": model, "training": {"seq_len": 2, "global_batch": 1}}
    script = Script(**ask_worker("script", first_look, timeout_s))
    if not (seq_len := seq_len or script.training.get("seq_len")) or not script.arguments:
        raise BadInput("--seq-len", "--seq-len is missing; give the number of tokens in the script's longest sample")
    today = read_training(script.arguments)
    batch = {knob: today.knobs[knob] for knob in ("micro_batch", "grad_accum")}
    job: dict[str, Any] = {
        "model": model,
        "training": today.job["training"] | script.training | {"seq_len": seq_len},
        "hardware": {"devices_per_node": ranks},
        "search": {"engines": ["deepspeed", "fsdp"]},
        "baseline": {"config": {"micro_batch": batch["micro_batch"]} if global_batch else batch},
    }
    _set_baseline(job, script, typed.accelerate_file)
    path, text = get(job, "baseline.file"), get(job, "baseline.text")
    files = [_read(Path(path))] if path else [read(text, "command")] if text else []
    sharing = min((each.settings.data_parallel(ranks) for each in (*files, theirs) if each), default=ranks)
    put(job, "training.global_batch", global_batch or batch["micro_batch"] * batch["grad_accum"] * sharing)
    launched = {"no": "fp32"}.get(typed.precision or "", typed.precision)
    if get(job, "training.precision") == "fp32" and theirs and len(theirs.settings.precisions) == 1:
        launched = launched or theirs.settings.precisions[0]
    if get(job, "training.precision") == "fp32" and launched:
        put(job, "training.precision", launched)
    if script.flags.keys() == {"micro_batch", "grad_accum"} or script.trainer:
        for knob, flag in script.flags.items():
            model["command"] = [*without_flag(model["command"], flag.lstrip("-")), flag, f"{{{knob}}}"]
    else:
        # Another micro-batch would need an edit, or would change the global batch.
        put(job, "search.space.micro_batch", batch["micro_batch"])
    return job


def _set_baseline(job: dict[str, Any], script: Script, accelerate_file: str | None) -> None:
    engine = {name: script.arguments[name] for name in _ENGINE_ARGUMENTS if script.arguments.get(name)}
    if isinstance(engine.get("deepspeed"), str):
        put(job, "baseline.file", engine["deepspeed"])
    elif engine.keys() & {"deepspeed", "fsdp"}:
        put(job, "baseline.text", json.dumps(engine))
    elif accelerate_file:
        put(job, "baseline.file", accelerate_file)
    else:
        job["baseline"]["config"] |= {"engine": "fsdp", "stage": 0}
        return
    # Only plain DDP leaves the weights in 16 bits.
    job["training"].pop("master_weights", None)
