"""Lists the edits to a user's config file that change how much memory it needs, in that file's own keys."""

import copy
import json
from typing import Any, NamedTuple

from autotune.configs.findings import quoted
from autotune.configs.paths import Data, get, put
from autotune.configs.settings import Kind, UserFile
from autotune.configs.text import LINK

_ZERO = "zero_optimization"
_OFFLOADS = ("offload_optimizer", "offload_param")
_SMALL_BUCKET = 50_000_000


class Edit(NamedTuple):
    purpose: str
    kind: Kind
    """This says which of the user's files it changes."""
    values: Data

    @property
    def text(self) -> str:
        return f"{self.purpose} ({', '.join(f'{path}: {quoted(value)}' for path, value in self.values.items())})"


def edits_of(theirs: UserFile) -> list[list[Edit]]:
    """Return the edits in groups, of which at most one from each makes sense."""
    if "training" in theirs.documents:
        # A framework's file has keys of its own, which `autotune run` revises.
        return []
    if "deepspeed" in theirs.documents:
        groups = _zero_edits(theirs, "deepspeed", f"{_ZERO}.stage", f"{_ZERO}.{{}}.device")
        return [*groups, *_deepspeed_file_edits(theirs)]
    if theirs.settings.deepspeed:
        return _zero_edits(theirs, "accelerate", "deepspeed_config.zero_stage", "deepspeed_config.{}_device")
    return _fsdp_edits(theirs)


def edited(theirs: UserFile, edits: list[Edit]) -> str:
    """Return the text of the user's files with these edits made."""
    files = {kind: copy.deepcopy(document.data or {}) for kind, document in theirs.documents.items()}
    for edit in edits:
        for path, value in edit.values.items():
            put(files[edit.kind], path, value)
    return LINK.join(map(json.dumps, files.values()))


def _zero_edits(theirs: UserFile, kind: Kind, stage_path: str, device_path: str) -> list[list[Edit]]:
    stages = range((theirs.settings.stage or 0) + 1, 4)
    groups = [[Edit("shard more", kind, {stage_path: stage}) for stage in stages]]
    for name, what, place in zip(_OFFLOADS, ("optimizer", "parameters"), theirs.settings.offloads, strict=True):
        purpose, device = (f"offload the {what}", "cpu") if place == "none" else ("offload less", "none")
        groups.append([Edit(purpose, kind, {device_path.format(name): device})])
    return groups


def _deepspeed_file_edits(theirs: UserFile) -> list[list[Edit]]:
    zero = get(theirs.settings.deepspeed, _ZERO)
    unpinned = {f"{_ZERO}.{name}.pin_memory": False for name in _OFFLOADS if get(zero, f"{name}.pin_memory")}
    bucket = Edit("use smaller buckets", "deepspeed", {f"{_ZERO}.reduce_bucket_size": _SMALL_BUCKET})
    return [[Edit("unpin host memory", "deepspeed", unpinned)] * bool(unpinned), [bucket]]


def _fsdp_edits(theirs: UserFile) -> list[list[Edit]]:
    ((kind, document),) = theirs.documents.items()
    in_accelerate, settings = kind == "accelerate", theirs.settings
    if settings.fsdp is None:
        wrapped = {"fsdp_version": 2, "fsdp_auto_wrap_policy": "TRANSFORMER_BASED_WRAP"}
        values = {"distributed_type": "FSDP", "fsdp_config": wrapped}
        return [[Edit("shard with FSDP2", kind, values)] * in_accelerate]
    block: Any = (get(document.data, "fsdp_config") if in_accelerate else document.data) or {}

    def key(name: str) -> str:
        """Both readers take a key with or without fsdp_ before it."""
        usual, other = (f"fsdp_{name}", name) if in_accelerate else (name, f"fsdp_{name}")
        return other if other in block else usual

    def edit(purpose: str, name: str, value: object) -> Edit:
        return Edit(purpose, kind, {"fsdp_config." * in_accelerate + key(name): value})

    is_fsdp1 = str(block.get(key("version"), 1 if in_accelerate else 2)) == "1"
    whole = ("sharding_strategy", "FULL_SHARD") if is_fsdp1 else ("reshard_after_forward", True)
    offloaded = settings.offloads[0] != "none"
    offload = "offload_params" if in_accelerate else "cpu_offload"
    return [
        [edit("shard more", *whole)] * (settings.stage != 3 or settings.shard_over == "node"),
        [edit("offload less" if offloaded else "offload", offload, not offloaded)],
    ]
