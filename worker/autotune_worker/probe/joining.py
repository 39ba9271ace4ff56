"""Finds out whether a model can take several samples in one row, with none of them seeing another."""

from typing import Any

import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

from autotune.edits import varlen
from autotune_worker.probe.meta import MetaRunner, tensors_in

_RECORDING = "autotune_recording"
_TOKENS = 8
# Flash attention's limits.
_LARGEST_HEAD, _HEAD_MULTIPLE = 256, 8
_HARMLESS = {"scaling", "sliding_window", "position_ids", "cache_position", "use_cache", "is_causal", "max_length_q"}


class _OnMeta(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.runner = MetaRunner()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.runner.run(func, args, kwargs or {}, tensors_in((args, kwargs)))


def _attention_calls(model: Any) -> list[dict[str, Any]]:
    """Return the options of each call of attention in one pass on the meta device, and whether its shapes suit."""
    calls = []

    def record(module: Any, query: Any, key: Any, value: Any, mask: Any, **options: Any) -> tuple[Any, None]:
        size = query.shape[-1]
        suits = size == value.shape[-1] <= _LARGEST_HEAD and not size % _HEAD_MULTIPLE and mask is None
        causal = options.get("is_causal", getattr(module, "is_causal", False))
        calls.append(options | {"unsuited": not (suits and causal)})
        return query.transpose(1, 2), None

    transformers.AttentionInterface.register(_RECORDING, record)
    ids = torch.zeros(1, _TOKENS, dtype=torch.long, device="meta")
    with varlen.using(model.config, _RECORDING), _OnMeta():
        model.train()(input_ids=ids, position_ids=ids, use_cache=False, max_length_q=_TOKENS)
    return calls


def joins_samples(model: Any, blocks: int, seq_len: int) -> bool:
    config = model.config
    kinds = getattr(config, "layer_types", None) or []
    recurrent = any(isinstance(module, torch.nn.Conv1d) for module in model.modules())
    if recurrent or not model._supports_flash_attn or set(kinds) - {"full_attention", "sliding_attention"}:
        return False
    calls = _attention_calls(model)
    if len(calls) != blocks or not all("max_length_q" in call for call in calls):
        return False
    # Dropout, sinks and caps on the scores come as options that varlen_attn does not have.
    options = [value for call in calls for name, value in call.items() if name not in _HARMLESS]
    if any(torch.is_tensor(value) or value for value in options):
        return False
    # A model that puts its window only into the mask would lose it.
    sliding = kinds.count("sliding_attention") if kinds else blocks
    has_window = (getattr(config, "sliding_window", None) or seq_len) < seq_len
    return not has_window or sum(bool(call.get("sliding_window")) for call in calls) == sliding
