"""Takes the loss of a micro-batch: the model's own, or DPO's."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import ModulesToSaveWrapper
from torch.nn import functional

from autotune.spec import Job
from autotune_worker.switches.log_probs import log_probs
from autotune_worker.training.data import Batch

_BETA = 0.1


class Objective:
    def __init__(self, job: Job, model: Any, reference: Any = None) -> None:
        """Without `reference`, the model itself serves as one, with its adapters off."""
        self.training, self.reference = job.training, model if reference is None else reference
        self.adapted = [each for each in model.modules() if isinstance(each, BaseTunerLayer | ModulesToSaveWrapper)]

    def __call__(self, wrapped: Any, batch: Batch) -> torch.Tensor:
        """`wrapped` is the model inside its engine. A DPO batch holds the chosen rows, and then the rejected."""
        if self.training.task == "sft":
            loss: torch.Tensor = wrapped(**batch).loss
            return loss
        policy = log_probs(wrapped, batch)
        with torch.no_grad(), self._without_adapters():
            usual = log_probs(self.reference, batch)
        chosen, rejected = (policy - usual).chunk(2)
        return -functional.logsigmoid(_BETA * (chosen - rejected)).mean()

    @contextmanager
    def _without_adapters(self) -> Iterator[None]:
        # PEFT's own switch also freezes the adapters, which would disturb the hooks of the pass that is under way.
        for layer in self.adapted:
            layer._disable_adapters = True
        yield
        for layer in self.adapted:
            layer._disable_adapters = False
