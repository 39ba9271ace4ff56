"""Attaches an answer's edits to Trainer, once the program imports it. `autotune launch` and trials both call this."""

import pkgutil
from collections.abc import Callable
from typing import Any

from autotune.patching import after_import, around
from autotune.protocol import Edits
from autotune.spec.command import CHECKPOINTING_FLAGS


def set_arguments(settings: Callable[[Any], dict[str, Any]]) -> None:
    """Override TrainingArguments, however the script makes them."""

    def post_init(original: Callable[..., Any], arguments: Any) -> None:
        wanted = dict(settings(arguments))
        for ending in ("", "_kwargs"):
            older, newer = (flag + ending for flag in CHECKPOINTING_FLAGS)
            if older in wanted and hasattr(arguments, newer):
                wanted |= {newer: wanted[older], older: None}
        for name, value in wanted.items():
            setattr(arguments, name, value)
        original(arguments)

    after_import(
        "transformers.training_args", lambda module: around(module.TrainingArguments, "__post_init__")(post_init)
    )


def attach(edits: Edits) -> None:
    def train(*args: Any, **kwargs: Any) -> Any:
        return pkgutil.resolve_name("autotune.edits.trainer:train")(edits, *args, **kwargs)

    set_arguments(lambda _: edits.arguments)
    after_import("transformers.trainer", lambda module: around(module.Trainer, "train")(train))
