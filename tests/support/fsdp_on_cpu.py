"""Importing this lets a script's Trainer start FSDP2 and ring attention on CPU ranks, as it does on GPUs."""

from accelerate import Accelerator
from accelerate.state import AcceleratorState, PartialState
from accelerate.utils import DistributedType

from tests.support.tasks.ring import use_ring_on_cpu

_usual = AcceleratorState.__init__


def _start(state, *args, fsdp_plugin=None, **kwargs):
    """This is the branch that accelerate takes only for GPUs. All that follows from it is accelerate's own."""
    _usual(state, *args, fsdp_plugin=fsdp_plugin, **kwargs)
    if fsdp_plugin and state.distributed_type == DistributedType.MULTI_CPU:
        state.distributed_type = PartialState._shared_state["distributed_type"] = DistributedType.FSDP
        if state._mixed_precision != "no":
            fsdp_plugin.set_mixed_precision(state._mixed_precision)
        state.fsdp_plugin = fsdp_plugin


AcceleratorState.__init__ = _start
use_ring_on_cpu()
Accelerator.multi_device = property(lambda accelerator: accelerator.use_distributed)
