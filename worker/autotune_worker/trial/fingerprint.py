"""Records the fingerprint of a program's first steps."""

import math
import random
import re
from collections.abc import Callable, Mapping
from typing import Any

import accelerate
import numpy as np
import torch
from torch.distributed.tensor import DTensor

from autotune.proof import Fingerprint
from autotune_worker.patching import around
from autotune_worker.training.group import total

_SEED = 0
_RATES = 3
_IGNORED_LABEL = -100
_PRIME = 1_000_003
# Attributes in which modules keep a rate of dropout or of other noise.
_NOISE = re.compile("dropout|pdrop|drop_prob|layerdrop|jitter_noise|neftune_noise_alpha")
_HYPERPARAMETERS = ("betas", "eps", "weight_decay", "momentum")
_ADAMS = ("Adam", "AdamW", "FusedAdam", "DeepSpeedCPUAdam")


def seed_everything() -> None:
    """A script that sets no seed must still build the same weights and take the same samples in every trial."""
    random.seed(_SEED)
    np.random.seed(_SEED)
    torch.manual_seed(_SEED)


def _whole(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def _innermost(optimizer: Any) -> Any:
    while hasattr(optimizer, "optimizer"):
        optimizer = optimizer.optimizer
    return optimizer


def _describe(optimizer: Any) -> str:
    name, parts = type(optimizer).__name__, []
    groups = optimizer.param_groups
    for key in _HYPERPARAMETERS:
        values = {", ".join(f"{each:g}" for each in np.ravel(group[key])) for group in groups if group.get(key)}
        if values:
            parts.append(f"{key} {' and '.join(sorted(values))}")
    return f"{'Adam' if name in _ADAMS else name} ({'; '.join(parts)})"[:500]


def _token_checksum(batch: Mapping[str, Any]) -> torch.Tensor | None:
    ids, labels, mask = (batch.get(name) for name in ("input_ids", "labels", "attention_mask"))
    if not isinstance(ids, torch.Tensor):
        return None
    if isinstance(labels, torch.Tensor) and labels.shape == ids.shape:
        # Padding-free rows ignore each sample's first label, and do so at every micro-batch.
        ids = labels[labels != _IGNORED_LABEL]
    elif isinstance(mask, torch.Tensor) and mask.shape == ids.shape:
        ids = ids[mask.bool()]
    return ((ids.long() + 1) ** 2 % _PRIME).sum()


class Recorder:
    """The observer calls it in the program's thread. `fingerprint` is called while the program waits."""

    def __init__(self, *, emulated: bool, by_trainer: bool) -> None:
        self.emulated, self.by_trainer = emulated, by_trainer
        self.steps = 0
        self.rates: list[float] = []
        self.fields: dict[str, Any] = {}
        self._noise: list[tuple[torch.nn.Module, str, float]] = []
        self._checksums: list[torch.Tensor | None] = []
        self._clipped_norm: Any = None
        self._overflowed = False
        for owner in (torch.nn.utils, accelerate.Accelerator):
            around(owner, "clip_grad_norm_")(self._note_clipping)

    def _note_clipping(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._clipped_norm = original(*args, **kwargs)
        return self._clipped_norm

    def note_batch(self, model: torch.nn.Module, batch: Mapping[str, Any]) -> None:
        if self.steps or self.emulated:
            return
        if not self._checksums:
            self._silence_noise(model)
            self._sum_weights(model)
        self._checksums.append(_token_checksum(batch))

    def _silence_noise(self, model: torch.nn.Module) -> None:
        for module in model.modules():
            is_dropout = "Dropout" in type(module).__name__
            for name, value in list(vars(module).items()):
                if isinstance(value, int | float) and value and (_NOISE.search(name) or (is_dropout and name == "p")):
                    self._noise.append((module, name, value))
                    setattr(module, name, type(value)(0))

    @torch.no_grad()
    def _sum_weights(self, model: torch.nn.Module) -> None:
        """Weights are rounded to bf16 first, so that an engine's cast does not change the sum."""
        whole = sharded = 0.0
        for weight in (each for each in model.parameters() if each.requires_grad):
            if hasattr(weight, "ds_tensor"):
                sharded += weight.ds_tensor.bfloat16().sum(dtype=torch.float32).item()
            else:
                whole += _whole(weight.bfloat16().sum(dtype=torch.float32)).item()
        narrow = any(weight.element_size() < 4 for weight in model.parameters())
        self.fields |= {"whole": whole, "sharded": sharded, "narrow": narrow}

    def note_backward(self, optimizer: Any) -> None:
        """Engines step their schedules at different moments, but none before the step's first backward pass."""
        if optimizer and len(self.rates) == self.steps < _RATES and not self._overflowed:
            self.rates.append(max(float(group.get("lr") or 0) for group in _innermost(optimizer).param_groups))

    def end_step(self, model: Any, optimizer: Any, losses: list[torch.Tensor], applied: bool, norm: Any) -> None:
        self.steps += 1
        self._overflowed |= not applied
        if self.steps > 1:
            return
        for module, name, value in self._noise:
            setattr(module, name, value)
        if not optimizer:
            return
        optimizer = _innermost(optimizer)
        # Between steps, ZeRO-3 leaves its weights only in the optimizer's state.
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        weights += [weight for weight in getattr(optimizer, "state", ()) if isinstance(weight, torch.Tensor)]
        self.fields["optimizer"] = _describe(optimizer)
        self.fields["weight_bits"] = min((8 * weight.element_size() for weight in weights), default=None)
        # Without a whole call of the model, its dropout was not switched off.
        if self.emulated or not applied or not self._checksums:
            return
        self.fields["grad_norm"] = self._grad_norm(model, norm)
        if self.by_trainer:
            # Only Trainer is known to scale its losses so that they add up to the step's.
            self.fields["loss"] = torch.stack(losses).float().sum().item()
        if len(self._checksums) >= len(losses) and all(each is not None for each in self._checksums):
            self.fields["samples"] = sum(each.item() for each in self._checksums if each is not None)

    def _grad_norm(self, model: torch.nn.Module, engine_norm: Any) -> float | None:
        norm = self._clipped_norm if engine_norm is None else engine_norm
        if norm is None:
            norm = torch.nn.utils.get_total_norm([each.grad for each in model.parameters() if each.grad is not None])
        value = _whole(torch.as_tensor(norm)).item()
        return value if value and math.isfinite(value) else None

    def fingerprint(self, *, mixed_precision: bool, copies: int) -> Fingerprint:
        """Add up the ranks' parts. `copies` is the number of ranks that take the same tokens."""
        own, ranks = self.fields, total(1)
        # Every rank must take part in every sum, and one that lacks a value spoils it.
        loss, samples, sharded = (total(own.get(name, math.nan)) for name in ("loss", "samples", "sharded"))
        sums = {"loss": loss / ranks, "samples": samples / copies, "weight_sum": own.get("whole", 0) + sharded}
        tf32 = torch.cuda.is_available() and torch.backends.cuda.matmul.fp32_precision == "tf32"
        return Fingerprint(
            **{name: own.get(name) for name in ("optimizer", "weight_bits", "grad_norm")},
            **{name: value for name, value in sums.items() if math.isfinite(value)},
            learning_rates=tuple(self.rates),
            narrow=mixed_precision or tf32 or own.get("narrow", False),
        )
