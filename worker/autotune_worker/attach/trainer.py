"""Attaches to Hugging Face Trainer and its subclasses, on which TRL, Axolotl and LLaMA-Factory are built."""

import contextlib
import dataclasses
import json
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.integrations import deepspeed as deepspeed_integration

from autotune.errors import BadInput
from autotune.knobs import Config
from autotune.spec.command import CHECKPOINTING_FLAGS
from autotune_worker.attach.lengths import longest_sample
from autotune_worker.attach.reading import Reading
from autotune_worker.patching import around, disable, replace
from autotune_worker.switches import checkpointing

_COPIED = (
    *("per_device_train_batch_size", "gradient_accumulation_steps", "max_grad_norm", "bf16", "fp16", "use_cpu"),
    *("torch_compile", "use_liger_kernel", "liger_kernel_config", "deepspeed", "fsdp", "fsdp_config"),
    *("pad_to_multiple_of", "ddp_bucket_cap_mb", "ddp_find_unused_parameters"),
    *(flag + ending for flag in CHECKPOINTING_FLAGS for ending in ("", "_kwargs")),
)
_ENDLESS = 10**6


def _set_arguments(settings: Callable[[Any], dict[str, Any]], scratch: Path) -> None:
    """Override TrainingArguments, however the script makes them. Trainer then reports and uploads nothing."""
    quiet = {"report_to": "none", "push_to_hub": False, "output_dir": str(scratch / "output"), "disable_tqdm": True}
    quiet |= {"auto_find_batch_size": False, "eval_on_start": False}

    @around(transformers.TrainingArguments, "__post_init__")
    def _(original: Callable[..., Any], arguments: Any) -> None:
        wanted = quiet | settings(arguments)
        for ending in ("", "_kwargs"):
            older, newer = (flag + ending for flag in CHECKPOINTING_FLAGS)
            if older in wanted and hasattr(arguments, newer):
                wanted |= {newer: wanted[older], older: None}
        for name, value in wanted.items():
            setattr(arguments, name, value)
        original(arguments)

    replace(transformers.Trainer, "evaluate", lambda *_, **__: defaultdict(float))


def _live_arguments(trainer: Any, replaced: dict[str, Any]) -> dict[str, Any]:
    arguments = trainer.args
    found = {name: replaced.get(name, getattr(arguments, name, None)) for name in _COPIED}
    defaults = dataclasses.asdict(type(arguments.accelerator_config)())
    own = dataclasses.asdict(arguments.accelerator_config)
    # Trainer adds the number of steps to this mapping itself.
    own["gradient_accumulation_kwargs"] = {
        name: value for name, value in (own["gradient_accumulation_kwargs"] or {}).items() if name != "num_steps"
    } or None
    found["accelerator_config"] = {name: value for name, value in own.items() if value != defaults[name]} or None
    if not found["fsdp"]:
        found |= {"fsdp": None, "fsdp_config": None}
    if (precision := trainer.accelerator.mixed_precision) in ("bf16", "fp16"):
        found[precision] = True
    return dict(
        json.loads(json.dumps({name: value for name, value in found.items() if value is not None}, default=str))
    )


def _schedule(trainer: Any, loader: Any) -> str:
    arguments, steps = trainer.args, trainer.args.max_steps
    if steps <= 0:
        steps = round(arguments.num_train_epochs * -(-len(loader) // arguments.gradient_accumulation_steps))
    kind = getattr(arguments.lr_scheduler_type, "value", arguments.lr_scheduler_type)
    if trainer.lr_scheduler:
        return f"{type(trainer.lr_scheduler).__name__} over {steps:,} steps"
    warm_up = arguments.get_warmup_steps(steps)
    return f"{kind} from {arguments.learning_rate:g} over {steps:,} steps, {warm_up:,} of warm-up"


def describe(reading: Reading, scratch: Path) -> None:
    def without_a_gpu(arguments: Any) -> dict[str, Any]:
        if torch.cuda.is_available():
            return {}
        # An estimate for a GPU may be made on a machine that has none.
        wanted = {"use_cpu": True, "fp16": False, "tf32": None}
        vars(arguments)["_replaced"] = {name: getattr(arguments, name) for name in wanted}
        return wanted

    _set_arguments(without_a_gpu, scratch)
    # Under ZeRO-3, the model would be built in parts.
    disable(deepspeed_integration, "set_hf_deepspeed_config")

    @around(transformers.Trainer, "__init__")
    def _(original: Callable[..., None], trainer: Any, *args: Any, **kwargs: Any) -> None:
        reading.in_trainer = True
        original(trainer, *args, **kwargs)

    @around(transformers.Trainer, "train")
    def _(_: Any, trainer: Any, *__: Any, **___: Any) -> None:
        arguments, classes = trainer.args, type(trainer).__mro__
        name = classes[0].__name__
        if getattr(arguments, "num_generations", None):
            raise BadInput("model.command", f"the command trains with {name}, whose generation Autotune cannot tune")
        reading.arguments = _live_arguments(trainer, vars(arguments).get("_replaced", {}))
        reading.replicas = max(arguments.n_gpu, 1)
        loader = trainer.get_train_dataloader()
        reading.schedule = _schedule(trainer, loader)
        reading.longest = longest_sample(loader, arguments.per_device_train_batch_size)
        reading.max_length = getattr(arguments, "max_length", None) or getattr(arguments, "max_seq_length", None)
        # An optimizer that needs real weights counts as unknown, which rules out every engine that would replace it.
        with contextlib.suppress(Exception):
            trainer.create_optimizer()
        reading.optimizer = trainer.optimizer
        model = trainer.model
        base = model.get_base_model() if hasattr(model, "get_base_model") else model
        by_trl = any(kind.__module__.startswith("trl.") for kind in classes)
        reading.training = {
            "packing": getattr(arguments, "packing", None) or getattr(arguments, "sample_packing", None),
            "task": "dpo" if any(kind.__name__ == "DPOTrainer" for kind in classes) else None,
            # TRL puts a forward of its own in place, which takes the loss in chunks.
            "chunked_loss": by_trl and "forward" in vars(base),
        }
        if reading.arguments.get(CHECKPOINTING_FLAGS[0]):
            checkpointing.turn_off(model)
        reading.stop(model, "trainer", name)


class _OnlySteps(transformers.TrainerCallback):  # type: ignore[misc]
    """Comes after Trainer's own callbacks, and overrules their wish to evaluate and save."""

    def on_step_end(self, _: Any, __: Any, control: Any, **___: Any) -> None:
        control.should_evaluate = control.should_save = False

    on_epoch_end = on_step_end


def _check(trainer: Any, config: Config) -> None:
    """A trial of settings that the script overrules would be a trial of something else."""
    arguments = trainer.args
    engine = "deepspeed" if trainer.is_deepspeed_enabled else "fsdp" if trainer.is_fsdp_enabled else None
    compared = {
        "the micro-batch": (arguments.per_device_train_batch_size, config.micro_batch),
        "the accumulation": (arguments.gradient_accumulation_steps, config.grad_accum),
        "the engine": (engine or "plain PyTorch", config.engine if config.uses_engine else "plain PyTorch"),
    }
    for what, (live, wanted) in compared.items():
        if live != wanted:
            raise RuntimeError(f"the launch sets {what} to {wanted}, but the trainer ends up with {live}")


def observe(config: Config, in_code: dict[str, Any], scratch: Path) -> None:
    """Make Trainer take nothing but steps, from no checkpoint and without end. accelerate or DeepSpeed reports them.

    `in_code` holds the arguments that the answer tells the user to put into their script.
    """
    _set_arguments(lambda _: in_code, scratch)

    @around(transformers.Trainer, "train")
    def _(original: Callable[..., Any], trainer: Any, *_: Any, **__: Any) -> Any:
        _check(trainer, config)
        trainer.args.max_steps = _ENDLESS
        trainer.add_callback(_OnlySteps)
        return original(trainer)
