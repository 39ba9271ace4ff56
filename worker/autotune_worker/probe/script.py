"""Runs a training script as far as the moment when it hands over its model."""

import contextlib
import os
import tempfile
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import torch
import torch.distributed as dist
import transformers

from autotune.engines.registry import FILE_ARGUMENTS
from autotune.errors import BadInput
from autotune.facts import Architecture, Script
from autotune.knobs import SEPARATE_INSTALLS, Config
from autotune.spec import Job
from autotune.spec.batch import accumulations
from autotune.trainers.exports import trial_file
from autotune_worker.probe.architecture import brief
from autotune_worker.runners import RUNNERS, runner_class
from autotune_worker.user_code.script import around, run_script, set_training_arguments, stop_saving

_FIELD = "model.command"


class _HandedOver(BaseException):
    """This is not an Exception, so that the script does not catch it."""


class _Seen:
    def __init__(self) -> None:
        self.model: torch.nn.Module | None = None
        self.trainer = self.reads_arguments = False
        self.precision: str | None = None
        self.clipping: float | None = None

    def arguments(self, arguments: Any) -> dict[str, Any]:
        self.precision = "bf16" if arguments.bf16 else "fp16" if arguments.fp16 else None
        self.clipping = arguments.max_grad_norm
        # So that the model is built whole and on the host, whatever its size.
        return {"use_cpu": True, **dict.fromkeys((*FILE_ARGUMENTS, "tf32")), "fp16": False}

    def take(self, model: torch.nn.Module, *, trainer: bool) -> NoReturn:
        self.model, self.trainer = model, trainer
        stop_saving()
        raise _HandedOver

    def hook(self, scratch: Path) -> None:
        set_training_arguments(self.arguments, scratch)

        @around(transformers.HfArgumentParser, "__init__")
        def _parser(original: Callable[..., Any], parser: Any, *args: Any, **kwargs: Any) -> None:
            original(parser, *args, **kwargs)
            self.reads_arguments |= any(
                issubclass(each, transformers.TrainingArguments) for each in parser.dataclass_types
            )

        @around(transformers.Trainer, "train")
        def _trainer(_: Any, trainer: Any, *__: Any, **___: Any) -> None:
            self.take(trainer.model, trainer=True)

        for engine in RUNNERS.keys() - SEPARATE_INSTALLS.keys():
            # A worker may lack an engine that the script does not use.
            with contextlib.suppress(ImportError):
                runner_class(engine).hook_probe(lambda model: self.take(model, trainer=False))


def find_model(job: Job) -> tuple[torch.nn.Module, Script]:
    micro_batch, steps = next(iter(accumulations(job).items()))
    config = Config(engine=job.search.engines[0], stage=0, micro_batch=micro_batch, grad_accum=steps)
    unknown = Architecture(config={}, kind="own", block_classes=(), parameters=1)
    alone = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    os.environ.update(alone, GLOO_SOCKET_IFNAME="lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)  # type: ignore[attr-defined]
    seen, ending = _Seen(), "ended"
    with tempfile.TemporaryDirectory() as scratch:
        seen.hook(Path(scratch))
        try:
            run_script(job, config, trial_file(config, job, unknown), Path(scratch, "config.json"))
        except _HandedOver:
            pass
        except BadInput:
            raise
        except SystemExit as stop:
            ending = f"exited ({stop.code})"
        except Exception as error:
            traceback.print_exc()
            ending = f"failed ({type(error).__name__}: {brief(error)})"
    if seen.model is None:
        raise BadInput(_FIELD, f"{_FIELD} {ending} before it called Trainer.train or deepspeed.initialize")
    _check(job, seen)
    return seen.model, Script(trainer=seen.trainer, reads_arguments=seen.reads_arguments)


def _check(job: Job, seen: _Seen) -> None:
    """The job must describe the training that the script does."""
    if not seen.trainer:
        if not any("{config}" in word for word in job.model.command or ()):
            raise BadInput(_FIELD, f"{_FIELD} calls deepspeed.initialize, so it needs {{config}} where its file goes")
        return
    # A script that names no precision takes the job's, unless that is only a default.
    own = seen.precision or job.training.precision or "fp32"
    if own != job.precision:
        raise BadInput(
            "training.precision", f"training.precision is {job.precision}, but the script trains in {own}; use {own}"
        )
    if (seen.clipping or 0) != job.training.gradient_clipping:
        field, given = "training.gradient_clipping", job.training.gradient_clipping
        raise BadInput(field, f"{field} is {given:g}, but the script's max_grad_norm is {seen.clipping}; use that")
