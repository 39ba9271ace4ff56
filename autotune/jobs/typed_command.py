"""Takes apart a training command as it is typed, with its launcher and its variables."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from autotune.errors import BadInput
from autotune.spec.command import flag_value

_LAUNCHERS = re.compile(r"(.*/)?(torchrun|deepspeed|accelerate|python[0-9.]*)")
_MODULES = {"torch.distributed.run": "torchrun", "torch.distributed.launch": "torchrun"}
_COUNTS = ("nproc_per_node", "num_processes", "num_gpus")
_INLINE = re.compile(r"--(use_deepspeed|use_fsdp|zero_stage|fsdp_\w+|deepspeed_config_file|dynamo_backend)(=.*)?")


class TypedCommand(NamedTuple):
    words: list[str]
    """These are the script, or `-m` and a module, and its arguments."""
    env: dict[str, str]
    ranks: int | None = None
    accelerate_file: str | None = None
    precision: str | None = None


def take_apart(typed: Sequence[str]) -> TypedCommand:
    words, env = list(typed), {}
    while words and re.fullmatch(r"\w+=.*", words[0]):
        name, _, env[name] = words.pop(0).partition("=")
    if words[1:2] == ["-m"] and words[2:3] and words[2] in _MODULES:
        words = [_MODULES[words[2]], *words[3:]]
    if words[:1] == ["trl"] and words[1:2] in (["sft"], ["dpo"]):
        words = ["-m", f"trl.scripts.{words[1]}", *words[2:]]
    if words and not _LAUNCHERS.fullmatch(words[0]):
        return TypedCommand(words, env)
    start = next((i for i, word in enumerate(words) if word.endswith(".py") or word in ("-m", "--module")), None)
    if start is None:
        raise BadInput("command", "the command names no script; give a .py file, or -m and a module")
    flags, script = words[1:start], ["-m" if words[start] == "--module" else words[start], *words[start + 1 :]]
    if inline := next(filter(_INLINE.fullmatch, flags), None):
        raise BadInput("command", f"the launcher gets {inline}; put its settings in a file, and pass --config_file")
    if any((flag_value(flags, name) or "1") != "1" for name in ("nnodes", "num_machines", "num_nodes")):
        raise BadInput("command", "the command is for several nodes; write a job with hardware.nodes, and submit it")
    count = next((value for name in _COUNTS if (value := flag_value(flags, name) or "").isdecimal()), None)
    cards = (flag_value(flags, "include") or "").partition(":")[2] or flag_value(flags, "gpu_ids") or "all"
    if cards != "all":
        env["CUDA_VISIBLE_DEVICES"] = cards
    ranks = int(count) if count else None if cards == "all" else cards.count(",") + 1
    return TypedCommand(script, env, ranks, flag_value(flags, "config_file"), flag_value(flags, "mixed_precision"))
