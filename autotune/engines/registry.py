"""Lists the engines by name. Each one's runner is in the worker."""

from autotune.engines.base import Engine
from autotune.engines.deepspeed.engine import DeepSpeed
from autotune.engines.fsdp.engine import Fsdp
from autotune.engines.gemini.engine import Gemini
from autotune.values import EngineName

ENGINES: dict[EngineName, Engine] = {engine.name: engine for engine in (DeepSpeed(), Fsdp(), Gemini())}
FILE_ARGUMENTS = tuple(name for engine in ENGINES.values() for name in engine.file_arguments)
