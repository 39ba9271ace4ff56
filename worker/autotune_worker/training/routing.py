"""Decides which experts get the tokens of a trial under expert parallelism."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


def deal(choices: int, experts: int, ranks: int, load: float, device: torch.device) -> torch.Tensor:
    """Return an expert for each choice, so that the first rank's experts get `load` times an even share."""
    own, turns = experts // ranks, torch.arange(choices + 1, device=device)
    given = turns * round(choices * load / ranks) // max(choices, 1)
    return torch.where(given.diff() > 0, given[:-1] % own, own + (turns - given)[:-1] % (experts - own))


@contextmanager
def dealing(ranks: int, load: float) -> Iterator[None]:
    """Deal out the choices of every router. Its scores for those experts still weigh them, so it still trains."""
    usual = torch.topk

    def topk(scores: torch.Tensor, k: int, dim: int = -1, *args: Any, **kwargs: Any) -> Any:
        if scores.dim() != 2 or dim == 0 or scores.shape[1] % ranks:
            return usual(scores, k, dim, *args, **kwargs)
        tokens, experts = scores.shape
        chosen = deal(tokens * k, experts, ranks, load, scores.device).view(tokens, k)
        return torch.return_types.topk((scores.gather(1, chosen), chosen))

    torch.topk = topk  # type: ignore[assignment]
    try:
        yield
    finally:
        torch.topk = usual
