"""Checkpointing that keeps attention's output, which is small and, on long samples, the slowest part to recompute."""

import functools
from typing import Any

from torch.utils.checkpoint import CheckpointPolicy, create_selective_checkpoint_contexts


def _policy(_: Any, operator: Any, *__: Any, **___: Any) -> CheckpointPolicy:
    # By name, since flash attention's packages bring operators of their own.
    is_attention = any(word in str(operator) for word in ("attention", "attn"))
    return CheckpointPolicy.MUST_SAVE if is_attention else CheckpointPolicy.PREFER_RECOMPUTE


KEEP_ATTENTION: dict[str, Any] = {
    "use_reentrant": False,
    "context_fn": functools.partial(create_selective_checkpoint_contexts, _policy),
}
"""Arguments of torch's `checkpoint`."""
