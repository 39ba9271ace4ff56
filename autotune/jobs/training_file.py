"""Turns a TRL, Axolotl or LLaMA-Factory training file into the job that it means."""

import re
from typing import Any

from autotune.configs.paths import put
from autotune.errors import BadInput
from autotune.trainers.frameworks.settings import read_training
from autotune.trainers.reading import read

_NODE_GPUS = 8
_MODEL_KEY = re.compile(r"""^(\ufeff?['"]?|[{ \t]*")(base_model|model_name_or_path|train_dataset)['"]? *:""", re.M)


def is_training_text(text: str) -> bool:
    """A file that cannot be parsed is known by the key that names its model, so that it gets its own message."""
    return bool(_MODEL_KEY.search(text))


def job_of_training_file(text: str, name: str, gpus: int | None = None, found_gpus: int = 1) -> dict[str, Any]:
    """`text` may carry its DeepSpeed file. The count is `gpus`, else the file's own, else `found_gpus`."""
    theirs = read(text, name)
    if errors := theirs.review.errors:
        raise BadInput(errors[0].key or "file", f"{name}: {'; '.join(each.message for each in errors[:5])}")
    if not (theirs.settings.launcher and (data := theirs.documents["training"].data)):
        raise BadInput("file", f"{name} is no training file of TRL, Axolotl or LLaMA-Factory")
    file = read_training(data)
    if asked := theirs.settings.unsupported:
        problem = f"{name}: {asked[0]}. The built-in trials cannot run that"
        raise BadInput(asked[0].split()[0], f"{problem}; remove that, or tune the command with `autotune script`")
    if theirs.settings.stage is None:
        places = "neither beside that file nor in the current folder"
        raise BadInput("deepspeed", f"{name}: deepspeed is {file.deepspeed}, which is {places}")
    job, ranks = file.job, gpus or file.gpus or found_gpus
    nodes = ranks // _NODE_GPUS if ranks % _NODE_GPUS == 0 and ranks != found_gpus else 1
    if "grad_accum" in file.knobs:
        put(job, "training.global_batch", file.knobs["micro_batch"] * file.knobs["grad_accum"] * ranks)
    put(job, "search.engines", list(file.only.get("engine", ("deepspeed", "fsdp"))))
    hardware: dict[str, Any] = {"devices_per_node": ranks // nodes} | ({"nodes": nodes} if nodes > 1 else {})
    hardware |= {"device": "cpu"} if data.get("use_cpu") is True else {}
    return job | {"hardware": hardware, "baseline": {"file": name, "text": text}}
