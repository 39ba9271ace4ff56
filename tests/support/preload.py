"""Loaded once by the rig's fork servers and by the warm interpreter, after the worker's own preload.

It holds what each rank would otherwise load for itself. A worker cannot do the same: it does not know which models
will come, and on a card Colossal-AI starts CUDA as it loads.
"""

import contextlib
import gc
import importlib
import importlib.util

_MODELS = ("bart", "bert", "mixtral", "opt", "t5")

gc.disable()
for model in _MODELS:
    importlib.import_module(f"transformers.models.{model}.modeling_{model}")
importlib.import_module("tests.support.tasks.training")
if importlib.util.find_spec("colossalai"):
    importlib.import_module("autotune_worker.runners.gemini")
else:
    with contextlib.suppress(AttributeError):
        # DeepSpeed asks this once in each process that loads an operator, and the answer takes over a second.
        importlib.import_module("deepspeed.ops.op_builder.builder")._cpu_info()
gc.freeze()
gc.enable()
