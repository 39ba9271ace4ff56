"""Hooks a running script, to note what happens in each optimizer step and to wait at its end."""

import queue
import threading
from collections.abc import Callable
from typing import Any

import accelerate
import torch
import transformers
from torch.utils._pytree import tree_leaves

from autotune_worker.training.meters import Meter
from autotune_worker.user_code.script import around, stop_saving


class Stepper:
    def __init__(self, meter: Meter) -> None:
        self.meter = meter
        self.go = threading.Semaphore(0)
        self.ends: queue.SimpleQueue[tuple[bool, Any] | BaseException | None] = queue.SimpleQueue()
        """An item is a step's (applied, gradient norm), an exception, or None when the script has ended."""
        self.model: Any = None
        self.optimizer: Any = None
        self.inputs: tuple[Any, Any] = ((), {})
        self.longest = 0
        self.begin()

    def begin(self) -> None:
        self.marks: list[tuple[str, Any]] = [("", self.meter.mark())]
        self.losses: list[torch.Tensor] = []
        self.sizes: list[int] = []

    def watch(self, model: torch.nn.Module, optimizer: Any) -> None:
        self.model, self.optimizer = model, optimizer
        model.register_forward_pre_hook(self._note_batch, with_kwargs=True)
        stop_saving()

    def _note_batch(self, _: Any, args: Any, kwargs: Any) -> None:
        first = next((x for x in (kwargs.get("input_ids"), *tree_leaves((args, kwargs))) if _is_batched(x)), None)
        if torch.is_grad_enabled() and first is not None:
            self.inputs = args, kwargs
            self.sizes.append(len(first))
            if first.dim() == 2 and not first.is_floating_point():
                self.longest = max(self.longest, first.shape[1])

    def backward(self, original: Callable[..., Any], owner: Any, loss: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        self.marks.append(("forward_s", self.meter.mark()))
        returned = original(owner, loss, *args, **kwargs)
        self.marks.append(("backward_s", self.meter.mark()))
        self.losses.append(loss.detach())
        return returned

    def end_step(self, applied: bool, norm: Any) -> None:
        self.marks.append(("optimizer_s", self.meter.mark()))
        self.ends.put((applied, norm))
        self.go.acquire()

    def hook_trainer(self) -> None:
        """Hook a Trainer whose engine accelerate drives."""
        around(accelerate.Accelerator, "backward")(self.backward)

        @around(transformers.Trainer, "training_step")
        def _first(original: Callable[..., Any], trainer: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
            if self.model is None:
                self.watch(model, trainer.optimizer.optimizer)
            return original(trainer, model, *args, **kwargs)

        @around(accelerate.optimizer.AcceleratedOptimizer, "step")
        def _stepped(original: Callable[..., Any], optimizer: Any, *args: Any, **kwargs: Any) -> None:
            original(optimizer, *args, **kwargs)
            if self.losses:
                self.end_step(not optimizer.step_was_skipped, None)


def _is_batched(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.dim() > 0
