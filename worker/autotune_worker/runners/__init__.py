"""Each engine has a runner, which shards a model and takes its training steps."""

import pkgutil

from autotune.values import EngineName
from autotune_worker.training.runner import Runner

# By name, so that one engine's broken install leaves the others usable.
RUNNERS: dict[EngineName, str] = {
    "deepspeed": "autotune_worker.runners.deepspeed:DeepSpeedRunner",
    "fsdp": "autotune_worker.runners.fsdp:FsdpRunner",
    "colossalai": "autotune_worker.runners.gemini:GeminiRunner",
}


def runner_class(engine: EngineName) -> type[Runner]:
    found: type[Runner] = pkgutil.resolve_name(RUNNERS[engine])
    return found
