"""Each engine's knobs, files and memory. Its runner is in the worker."""

from autotune.engines.base import Engine
from autotune.engines.deepspeed.engine import DeepSpeed
from autotune.engines.fsdp.engine import Fsdp
from autotune.engines.gemini.engine import Gemini
from autotune.values import EngineName

ENGINES: dict[EngineName, Engine] = {"deepspeed": DeepSpeed(), "fsdp": Fsdp(), "colossalai": Gemini()}
