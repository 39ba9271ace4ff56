"""Reads what a script does today, from the objects that it has made and the flags that it has parsed."""

import argparse
import ast
import json
import re
import sys
from pathlib import Path
from typing import Any

from autotune.spec.command import CHECKPOINTING_FLAGS

_COPIED = (
    *("per_device_train_batch_size", "gradient_accumulation_steps", "max_grad_norm", "bf16", "fp16", "optim"),
    *("torch_compile", "use_liger_kernel", "liger_kernel_config", "deepspeed", "fsdp", "fsdp_config"),
    "pad_to_multiple_of",
    *(flag + ending for flag in CHECKPOINTING_FLAGS for ending in ("", "_kwargs")),
)
_FLAG_NAMES = {
    "micro_batch": r"(?!.*(eval|val|test|accum|grad)).*(batch|^bs$|bsz).*",
    "grad_accum": r".*(accum|^ga$).*",
}


def trainer_arguments(arguments: Any) -> dict[str, Any]:
    """Return those of a TrainingArguments' values that bear on speed or memory, as plain data."""
    found = {name: value for name in _COPIED if (value := getattr(arguments, name, None)) is not None}
    if isinstance(found.get("fsdp_config"), str):
        found["fsdp_config"] = json.loads(Path(found["fsdp_config"]).read_text())
    return dict(json.loads(json.dumps(found, default=str)))


class Flags:
    """These are the options of the script's own parsers, with the values that they got."""

    def __init__(self) -> None:
        self.values: dict[str, Any] = {}
        self._spelling: dict[str, str] = {}

    def note(self, parser: argparse.ArgumentParser, parsed: argparse.Namespace) -> None:
        self.values |= vars(parsed)
        self._spelling |= {
            each.dest: max(each.option_strings, key=len) for each in parser._actions if each.option_strings
        }

    def setting(self, today: dict[str, int]) -> dict[str, str]:
        """Return the flag of each knob, where just one has a fitting name and today's value."""
        found = {}
        for knob, value in today.items():
            names = [name for name in self._spelling if re.fullmatch(_FLAG_NAMES[knob], name)]
            if len(fitting := [name for name in names if self.values.get(name) == value]) == 1:
                found[knob] = self._spelling[fitting[0]]
        return found

    def clipping(self) -> float:
        """Return the norm at which a loop clips. Its first step is too dear to run here, so this reads its source."""
        calls = (each for each in ast.walk(ast.parse(Path(sys.argv[0]).read_bytes())) if isinstance(each, ast.Call))
        for call in (each for each in calls if getattr(each.func, "attr", None) == "clip_grad_norm_"):
            for limit in (*call.args[1:2], *(each.value for each in call.keywords if each.arg == "max_norm")):
                value = (
                    limit.value if isinstance(limit, ast.Constant) else self.values.get(getattr(limit, "attr", ""), 1)
                )
                return float(value) if isinstance(value, int | float) else 0
        return 0
