"""What the trial loop asks of an engine."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import torch

from autotune.facts import Architecture
from autotune.knobs import Config
from autotune.spec import Job
from autotune_worker.launch.rank import Rank
from autotune_worker.training.data import Batch


@dataclass(frozen=True)
class Setup:
    job: Job
    config: Config
    architecture: Architecture
    engine_file: dict[str, Any]
    device: torch.device
    sharded_build: bool = False
    """Never hold the whole model on one device, if the config shards parameters."""


class Runner(ABC):
    model: Any
    """The transformers model, under the engine's wrappers."""
    trained: tuple[Any, Any]
    """The model in those wrappers, and its optimizer."""

    @abstractmethod
    def __init__(self, setup: Setup) -> None: ...

    @classmethod  # noqa: B027
    def prepare(cls, config: Config, rank: Rank, engine_file: dict[str, Any] | None = None) -> None:
        """Compile what this config needs."""

    @abstractmethod
    def forward(self, batch: Batch, *, last: bool) -> torch.Tensor:
        """The micro-batch's loss. `last` ends the accumulation."""

    @abstractmethod
    def backward(self, loss: torch.Tensor) -> None: ...

    @abstractmethod
    def step(self) -> tuple[bool, torch.Tensor | float | None]:
        """Clip and update. Returns whether the update was applied, and the gradient norm before clipping."""
