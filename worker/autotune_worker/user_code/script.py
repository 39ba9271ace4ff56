"""Runs an unmodified training script in this process, so that it can be watched and can leave nothing behind."""

import io
import json
import os
import runpy
import shutil
import sys
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any

import accelerate
import torch
import torch.distributed as dist
import transformers

from autotune.errors import BadInput
from autotune.knobs import Config
from autotune.spec import Job
from autotune.spec.command import CHECKPOINTING_FLAGS
from autotune.trainers.script import filled
from autotune_worker.user_code.folder import enter_folder


def around(owner: Any, name: str) -> Callable[[Callable[..., Any]], None]:
    """Replace an attribute by the decorated function, which gets the original first."""

    def install(replacement: Callable[..., Any]) -> None:
        original = getattr(owner, name)
        setattr(owner, name, wraps(original)(lambda *args, **kwargs: replacement(original, *args, **kwargs)))

    return install


def disable(owner: Any, *names: str) -> None:
    for name in names:
        setattr(owner, name, lambda *_, **__: None)


def stop_saving() -> None:
    """Turn saving off once training begins. Before that, a script may rightly write its data caches."""

    @around(torch, "save")
    def _(original: Callable[..., Any], obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
        # Pickling a tensor, as for another rank, saves it to memory.
        if isinstance(f, io.BytesIO):
            original(obj, f, *args, **kwargs)

    disable(transformers.Trainer, "_save_checkpoint", "save_model", "save_state")
    disable(transformers.PreTrainedModel, "save_pretrained")
    disable(accelerate.Accelerator, "save_state", "save_model", "save")


def set_training_arguments(settings: Callable[[Any], dict[str, Any]], scratch: Path) -> None:
    """Override the script's TrainingArguments, however it makes them.

    Trainer then reports, evaluates, saves and uploads nothing.
    """
    quiet = {"report_to": "none", "push_to_hub": False, "output_dir": str(scratch / "output"), "disable_tqdm": True}
    quiet |= {"save_strategy": "no", "eval_strategy": "no", "eval_on_start": False, "load_best_model_at_end": False}

    @around(transformers.TrainingArguments, "__post_init__")
    def _(original: Callable[..., Any], arguments: Any) -> None:
        wanted, (older, newer) = quiet | {"auto_find_batch_size": False} | settings(arguments), CHECKPOINTING_FLAGS
        if older in wanted and hasattr(arguments, newer):
            wanted[newer] = wanted.pop(older)
            setattr(arguments, older, None)
        for name, value in wanted.items():
            setattr(arguments, name, value)
        original(arguments)


def run_script(job: Job, config: Config, file: dict[str, Any], path: Path) -> None:
    """Run the script, with its config file at `path`. The process group must exist."""
    enter_folder(job)
    path.write_text(json.dumps(file))
    os.environ["WANDB_MODE"] = "disabled"
    disable(dist, "init_process_group", "destroy_process_group")
    words = filled(job.model.command or (), config, job, str(path))
    if words[0] == "-m":
        sys.argv = words[1:]
        runpy.run_module(words[1], run_name="__main__", alter_sys=True)
        return
    if not (script := words[0] if Path(words[0]).is_file() else shutil.which(words[0])):
        raise BadInput("model.command", f"model.command starts with {words[0]}, which is not in {Path.cwd()}")
    sys.argv = [script, *words[1:]]
    sys.path.insert(0, str(Path(script).resolve().parent))
    runpy.run_path(script, run_name="__main__")
