"""`autotune script`: tunes a training command as it is typed after `deepspeed --autotuning`, with no job file."""

import json
import tempfile
from pathlib import Path
from typing import Annotated, Any

import typer

from autotune.cli.run import Fresh, Out, run
from autotune.configs.text import parse
from autotune.engines.deepspeed.autotuning import autotuning_of
from autotune.errors import BadInput
from autotune.jobs.loading import read_user_file

_FILE_FLAGS = ("--deepspeed", "--deepspeed_config", "--deepspeed-config")
# DeepSpeed's key: (the placeholder, Trainer's flag)
_BATCH_KEYS = {
    "train_micro_batch_size_per_gpu": ("micro_batch", "--per_device_train_batch_size"),
    "gradient_accumulation_steps": ("grad_accum", "--gradient_accumulation_steps"),
    "train_batch_size": ("global_batch", None),
}


def script(
    command: Annotated[list[str], typer.Argument(metavar="SCRIPT [ARGUMENTS]...", help="With --deepspeed FILE.")],
    seq_len: Annotated[int, typer.Option(help="Tokens in the script's longest sample.")],
    devices: Annotated[int, typer.Option(min=1, help="Ranks on this machine.")] = 1,
    global_batch: Annotated[int | None, typer.Option(help="Default: the file's limits, else today's.")] = None,
    max_trials: int | None = None,
    out: Out = Path("out"),
    fresh: Fresh = False,
) -> None:
    """Tune a training script from the DeepSpeed file that it is given. Autotune's options go before the script."""
    job = job_of(command, seq_len, devices, global_batch) | {"search": {"max_trials": max_trials}}
    with tempfile.TemporaryDirectory() as scratch:
        (job_file := Path(scratch, "job.json")).write_text(json.dumps(job))
        run(job_file, out, fresh)


def job_of(command: list[str], seq_len: int, devices: int, global_batch: int | None) -> dict[str, Any]:
    words = list(command)
    name = next(filter(None, (_swap(words, flag, "{config}") for flag in _FILE_FLAGS)), None)
    if not name:
        raise BadInput("command", "the command has no --deepspeed FILE or --deepspeed_config FILE; write a job for it")
    text, _ = read_user_file(Path(name), "command")
    asked, file = autotuning_of(text, name) or {}, parse(text, name).data or {}
    # DeepSpeed's own examples have a space after a key.
    mapped = {key.strip(): flag for key, flag in asked.get("arg_mappings", {}).items()}
    today: dict[str, int] = {}
    for key, (knob, usual) in _BATCH_KEYS.items():
        flag = mapped.get(key, usual)
        value = (flag and _swap(words, flag, f"{{{knob}}}")) or str(file.get(key))
        if value.isdecimal():
            today[knob] = int(value)
    if "micro_batch" not in today:
        problem = f"neither the command nor {name} says which micro-batch runs today"
        raise BadInput("command", f"{problem}; pass --per_device_train_batch_size, or the flag in arg_mappings")
    batch: Any = today.pop("global_batch", today["micro_batch"] * today.get("grad_accum", 1) * devices)
    if most := asked.get("global_batch", {}).get("max"):
        batch = {"min": asked["global_batch"]["min"], "max": most}
    return {
        "model": {"command": words, "folder": str(Path.cwd())},
        "training": {"seq_len": seq_len, "global_batch": global_batch or batch},
        "hardware": {"devices_per_node": devices},
        "baseline": {"file": name, "config": {"micro_batch": today["micro_batch"]} if global_batch else today},
    }


def _swap(words: list[str], flag: str, placeholder: str) -> str | None:
    """Put the placeholder in place of the flag's value, and return that value."""
    for index, word in enumerate(words):
        if word.startswith(f"{flag}="):
            words[index] = f"{flag}={placeholder}"
            return word.removeprefix(f"{flag}=")
        if word == flag and not (*words, "-")[index + 1].startswith("-"):
            value, words[index + 1] = words[index + 1], placeholder
            return value
    return None
