"""Imported once by the fork server, so that each trial's fresh processes start with the libraries loaded.

Nothing here may start CUDA or a thread pool: neither survives a fork.
"""

import contextlib
import gc
import importlib

from autotune.processes import die_with_parent

_MODULES = (
    "autotune_worker.tasks",
    "autotune_worker.probe.links",
    "autotune_worker.runners.fsdp",
    "autotune_worker.runners.deepspeed",
    # The libraries import these late, in every trial.
    "torch._inductor.compile_fx",
    "torch.distributed.elastic.multiprocessing",
    "deepspeed.runtime.zero.muon.original_muon",
    "deepspeed.runtime.zero.stage3",
    "deepspeed.runtime.superoffload.superoffload_stage3",
    "deepspeed.module_inject.auto_ep_layer",
    "transformers.trainer",
    "transformers.models.llama.modeling_llama",
    "transformers.models.gpt2.modeling_gpt2",
)

die_with_parent()
gc.disable()
for module in _MODULES:
    # A library that fails here fails again in the worker's self-test, which reports why.
    with contextlib.suppress(Exception):
        importlib.import_module(module)
# DeepSpeed collects garbage several times as it starts; frozen objects are not scanned.
gc.freeze()
gc.enable()
