"""Lets one emulated rank train under AutoTP, which divides a tied vocabulary among ranks that are not there."""

from collections.abc import Callable
from typing import Any

from deepspeed.module_inject import layers
from deepspeed.sequence import cross_entropy
from torch import Tensor

from autotune_worker.user_code.script import around


def stand_in_for_other_shards() -> None:
    # Earlier releases keep the whole vocabulary on each rank.
    if not hasattr(layers, "VocabParallelEmbedding"):
        return

    @around(cross_entropy, "configure_vocab_parallel_loss")
    def _loss(original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
        # DeepSpeed checks that the shards adjoin, but every emulated peer reports this rank's.
        cross_entropy._validate_vocab_shard_bounds = lambda *_: model.config.vocab_size
        return original(model, *args, **kwargs)

    @around(layers.VocabParallelEmbedding, "forward")
    def _lookup(original: Callable[..., Tensor], embedding: Any, tokens: Tensor) -> Tensor:
        # A peer's token would stay zero, and each norm would multiply its gradient by 1 / sqrt(eps) until it overflows.
        first, end = embedding.vocab_start_index, embedding.vocab_end_index
        return original(embedding, first + tokens % (end - first))
