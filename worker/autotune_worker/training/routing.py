"""Spreads an emulated rank's tokens evenly over the experts."""

from typing import Any

import torch


def route_evenly() -> None:
    """Deal out the choices of every router in turn.

    An emulated rank gathers copies of its own rows of a router's weight, so the router would see ties. Under expert
    parallelism, those would give this rank all of the tokens, or none.
    """
    usual = torch.topk

    def topk(scores: torch.Tensor, k: int, dim: int = -1, *args: Any, **kwargs: Any) -> Any:
        if scores.dim() != 2 or dim == 0:
            return usual(scores, k, dim, *args, **kwargs)
        tokens, experts = scores.shape
        chosen = torch.arange(tokens * k, device=scores.device).view(tokens, k) % experts
        return torch.return_types.topk((scores.gather(1, chosen), chosen))

    torch.topk = topk  # type: ignore[assignment]
