"""Runs a training script as far as the moment when it hands over its model."""

import argparse
import contextlib
import os
import tempfile
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import accelerate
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
from autotune_worker.probe.script_settings import Flags, trainer_arguments
from autotune_worker.runners import RUNNERS, runner_class
from autotune_worker.user_code import lightning
from autotune_worker.user_code.script import around, run_script, set_training_arguments, stop_saving

_FIELD = "model.command"
_HOOKS = "Trainer.train, Accelerator.prepare, Lightning's Trainer.fit or deepspeed.initialize"
Call = Callable[..., Any]


class _Stopped(BaseException):
    """This is not an Exception, so that the script does not catch it."""


class _Watcher:
    def __init__(self) -> None:
        self.model: torch.nn.Module | None = None
        self.found: dict[str, Any] = {"trainer": False, "reads_arguments": False}
        self.arguments: dict[str, Any] = {}
        self.flags = Flags()
        self.trained_alone = False

    def take(self, model: torch.nn.Module, **found: Any) -> NoReturn:
        self.model, self.found = model, self.found | found | {"arguments": self.arguments}
        stop_saving()
        raise _Stopped

    def take_loop(self, model: torch.nn.Module, loop: str, loader: Any, steps: int, **arguments: Any) -> NoReturn:
        size = getattr(loader, "batch_size", None) or getattr(
            getattr(loader, "batch_sampler", None), "batch_size", None
        )
        if not size:
            raise BadInput(_FIELD, f"{_FIELD} trains with no DataLoader that has a batch size, so its batch is unknown")
        self.arguments |= {"per_device_train_batch_size": size, "gradient_accumulation_steps": steps, **arguments}
        self.take(model, loop=loop, flags=self.flags.setting({"micro_batch": size, "grad_accum": steps}))

    def hook(self, job: Job, scratch: Path) -> None:
        @around(argparse.ArgumentParser, "parse_known_args")
        def _parsed(original: Call, parser: Any, *args: Any, **kwargs: Any) -> Any:
            parsed, rest = original(parser, *args, **kwargs)
            self.flags.note(parser, parsed)
            kinds = getattr(parser, "dataclass_types", ())
            self.found["reads_arguments"] |= any(issubclass(each, transformers.TrainingArguments) for each in kinds)
            return parsed, rest

        @around(torch.autograd, "backward")
        def _unhooked(*_: Any, **__: Any) -> None:
            self.trained_alone = True
            raise _Stopped

        self._hook_trainer(scratch)
        self._hook_accelerate()
        for package in lightning.used_by(job):
            self._hook_lightning(package)
        for engine in RUNNERS.keys() - SEPARATE_INSTALLS.keys():
            # A worker may lack an engine that the script does not use.
            with contextlib.suppress(ImportError):
                runner_class(engine).hook_probe(self.take)

    def _hook_trainer(self, scratch: Path) -> None:
        def on_the_host(arguments: Any) -> dict[str, Any]:
            self.arguments = trainer_arguments(arguments)
            # So that the model is built whole and on the host, whatever its size.
            return {"use_cpu": True, **dict.fromkeys((*FILE_ARGUMENTS, "tf32")), "fp16": False}

        set_training_arguments(on_the_host, scratch)

        @around(transformers.Trainer, "train")
        def _train(_: Call, trainer: Any, *__: Any, **___: Any) -> None:
            given, kinds = trainer.args, [each.__name__ for each in type(trainer).__mro__]
            if getattr(given, "num_generations", None):
                raise BadInput(_FIELD, f"{_FIELD} trains with {kinds[0]}, whose generation phase Autotune cannot tune")
            trained = (each for each in trainer.model.parameters() if each.requires_grad)
            training = {
                "seq_len": getattr(given, "max_length", None),
                "packing": getattr(given, "packing", None),
                "task": "dpo" if "DPOTrainer" in kinds else None,
                # TRL puts a forward of its own in place, which takes the loss in chunks.
                "chunked_loss": "forward" in vars(_base(trainer.model))
                and any("trl." in str(each) for each in type(trainer).__mro__),
                "master_weights": "none" if all(each.dtype == torch.bfloat16 for each in trained) else None,
            }
            today = {"micro_batch": given.per_device_train_batch_size, "grad_accum": given.gradient_accumulation_steps}
            flags = {} if self.found["reads_arguments"] else self.flags.setting(today)
            self.take(trainer.model, trainer=True, flags=flags, training={k: v for k, v in training.items() if v})

    def _hook_accelerate(self) -> None:
        prepared: list[Any] = []

        @around(accelerate.Accelerator, "__init__")
        def _made(original: Call, accelerator: Any, *args: Any, **kwargs: Any) -> None:
            if not self.arguments and (precision := kwargs.get("mixed_precision")) in ("bf16", "fp16"):
                self.arguments, kwargs["mixed_precision"] = {precision: True}, None
            original(accelerator, *args, **kwargs | {"cpu": True, "log_with": None})

        @around(accelerate.Accelerator, "prepare")
        def _prepare(original: Call, accelerator: Any, *given: Any, **kwargs: Any) -> Any:
            # Trainer prepares things too, before it trains.
            if "optim" in self.arguments:
                return original(accelerator, *given, **kwargs)
            prepared.extend(given)
            models = [each for each in prepared if isinstance(each, torch.nn.Module)]
            loaders = [each for each in prepared if isinstance(each, torch.utils.data.DataLoader)]
            if models and loaders:
                steps = accelerator.gradient_accumulation_steps
                self.take_loop(models[0], "accelerate", loaders[0], steps, max_grad_norm=self.flags.clipping())
            return given[0] if len(given) == 1 else given

    def _hook_lightning(self, package: Any) -> None:
        @around(package.Trainer, "__init__")
        def _made(original: Call, trainer: Any, **given: Any) -> None:
            precision = str(given.get("precision", ""))
            self.arguments = {"bf16": precision.startswith("bf16"), "fp16": precision.startswith("16")}
            alone = {"accelerator": "cpu", "devices": 1, "num_nodes": 1, "strategy": "auto", "precision": None}
            callbacks = lightning.without_savers(package, given.get("callbacks"))
            original(trainer, **given | lightning.QUIET | alone | {"callbacks": callbacks})

        # By then its data is set up, however the script provides it.
        @around(package.loops._FitLoop, "advance")
        def _first_epoch(_: Call, loop: Any) -> None:
            trainer, clipping = loop.trainer, loop.trainer.gradient_clip_val or 0
            loader, steps = trainer.train_dataloader, trainer.accumulate_grad_batches
            self.take_loop(trainer.lightning_module, "lightning", loader, steps, max_grad_norm=clipping)


def _base(model: Any) -> Any:
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def watch_script(job: Job) -> tuple[torch.nn.Module, Script]:
    # Any batch will do, since the script is stopped before it trains.
    micro_batch, steps = next(iter(accumulations(job).items()), (1, 1))
    config = Config(engine=job.search.engines[0], stage=0, micro_batch=micro_batch, grad_accum=steps)
    unknown = Architecture(config={}, kind="own", block_classes=(), parameters=1)
    alone = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    os.environ.update(alone, GLOO_SOCKET_IFNAME="lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)  # type: ignore[attr-defined]
    watcher, ending, backward = _Watcher(), "ended", torch.autograd.backward
    with tempfile.TemporaryDirectory() as scratch:
        watcher.hook(job, Path(scratch))
        try:
            run_script(job, config, trial_file(config, job, unknown), Path(scratch, "config.json"))
        except _Stopped:
            ending = "began to train" if watcher.trained_alone else ending
        except BadInput:
            raise
        except SystemExit as stop:
            ending = f"exited ({stop.code})"
        except Exception as error:
            traceback.print_exc()
            ending = f"failed ({type(error).__name__}: {brief(error)})"
    torch.autograd.backward = backward
    if watcher.model is None:
        fix = "; give Autotune its model with model.factory" * watcher.trained_alone
        raise BadInput(_FIELD, f"{_FIELD} {ending} before it called {_HOOKS}{fix}")
    return watcher.model, Script(**watcher.found)


def find_model(job: Job) -> tuple[torch.nn.Module, Script]:
    """Return the script's model, if the job describes the training that the script does."""
    model, script = watch_script(job)
    if not (script.trainer or script.loop):
        if not any("{config}" in word for word in job.model.command or ()):
            raise BadInput(_FIELD, f"{_FIELD} calls deepspeed.initialize, so it needs {{config}} where its file goes")
        return model, script
    # A script that names no precision takes the job's, unless that is only a default.
    named = next((name for name in ("bf16", "fp16") if script.arguments.get(name)), None)
    if (own := named or job.training.precision or "fp32") != job.precision:
        raise BadInput(
            "training.precision", f"training.precision is {job.precision}, but the script trains in {own}; use {own}"
        )
    if (clipping := script.arguments.get("max_grad_norm", 0)) != job.training.gradient_clipping:
        field, given = "training.gradient_clipping", job.training.gradient_clipping
        raise BadInput(field, f"{field} is {given:g}, but the script's max_grad_norm is {clipping}; use that")
    return model, script
