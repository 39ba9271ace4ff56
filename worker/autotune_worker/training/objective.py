"""Takes the loss of a micro-batch: the model's own, DPO's or ASFT's."""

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

_BETA = _ANCHORING = 0.1


def _predictions(logits: torch.Tensor) -> torch.Tensor:
    """Return a row for each position that has a next token. This is a copy, unless there is one sample."""
    return logits[:, :-1].contiguous().flatten(0, 1)


def _surprise(predictions: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    return functional.cross_entropy(predictions, labels[:, 1:].flatten(), reduction="none").view(len(labels), -1)


def _unlabelled(batch: Batch) -> Batch:
    return {name: value for name, value in batch.items() if name != "labels"}


def _preference(margins: torch.Tensor) -> torch.Tensor:
    return -functional.logsigmoid(_BETA * margins).mean()


class Objective:
    def __init__(self, job: Job, model: Any, reference: Any = None, *, autocast: bool = False) -> None:
        """Without `reference`, the model itself serves as one, with its adapters off."""
        self.training, self.reference, self.autocast = job.training, model if reference is None else reference, autocast
        self.adapted = [each for each in model.modules() if isinstance(each, BaseTunerLayer | ModulesToSaveWrapper)]

    def __call__(self, wrapped: Any, batch: Batch) -> torch.Tensor:
        """`wrapped` is the model inside its engine. A DPO batch holds the chosen rows, and then the rejected."""
        if self.training.task == "sft":
            loss: torch.Tensor = wrapped(**batch).loss
            return loss
        if self.training.task == "asft":
            return self._anchored(wrapped, batch)
        if self.training.joined_pairs:
            return self._joined(wrapped, batch)
        policy = log_probs(wrapped, batch)
        with torch.no_grad(), self._without_adapters():
            usual = log_probs(self.reference, batch)
        chosen, rejected = (policy - usual).chunk(2)
        return _preference(chosen - rejected)

    def _reference_logits(self, batch: Batch) -> torch.Tensor:
        with torch.no_grad(), self._without_adapters():
            logits: torch.Tensor = self.reference(**_unlabelled(batch)).logits
        return logits

    def _anchored(self, wrapped: Any, batch: Batch) -> torch.Tensor:
        """Weigh each token's loss by its probability, and add the divergence from the reference model.

        This holds the tensors that LLaMA-Factory does, among them those of the model's own loss, which goes unused.
        """
        anchor = self._reference_logits(batch)
        # Under autocast, accelerate widens what a model returns.
        anchor = anchor.float() if self.autocast else anchor
        output = wrapped(**batch)
        wide = output.logits.float()
        output.logits = wide if self.autocast else output.logits
        own, usual = _predictions(wide), _predictions(anchor)
        surprise = _surprise(own, batch["labels"])
        divergence = functional.kl_div(own.log_softmax(-1), usual.softmax(-1), reduction="none").sum(-1)
        loss: torch.Tensor = (surprise * (-surprise.detach()).exp()).mean() + _ANCHORING * divergence.mean()
        return loss

    def _joined(self, wrapped: Any, batch: Batch) -> torch.Tensor:
        """Take DPO's loss where the first half of each row is chosen, and the rest rejected."""
        output = wrapped(**_unlabelled(batch))
        wide = output.logits.float()
        # LLaMA-Factory's v1 trainer keeps these for its log, while the reference model runs.
        _logged = _predictions(wide)
        own = _surprise(_predictions(wide), batch["labels"])
        usual_logits = self._reference_logits(batch).float()
        gains = _surprise(_predictions(usual_logits), batch["labels"]) - own
        chosen, rejected = (half.sum(-1) for half in gains.tensor_split(2, dim=-1))
        return _preference(chosen - rejected)

    @contextmanager
    def _without_adapters(self) -> Iterator[None]:
        # PEFT's own switch also freezes the adapters, which would disturb the hooks of the pass that is under way.
        for layer in self.adapted:
            layer._disable_adapters = True
        yield
        for layer in self.adapted:
            layer._disable_adapters = False
