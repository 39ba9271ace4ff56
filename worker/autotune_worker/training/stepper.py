"""Hooks a running script, to note what happens in each optimizer step and to wait at its end."""

import queue
import threading
from collections.abc import Callable, Mapping
from typing import Any, TypeGuard

import accelerate
import torch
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
        self.longest = self.ended = 0
        self.begin()

    def begin(self, steps: int = 1) -> None:
        """Forget the last step. The script will next wait after this many, which are noted as one."""
        self.steps = steps
        self._updates: list[tuple[bool, Any]] = []
        self.marks: list[tuple[str, Any]] = [("", self.meter.mark())]
        self.losses: list[torch.Tensor] = []
        self.sizes: list[int] = []
        self.tokens: list[torch.Tensor | int] = []

    def watch(self, model: torch.nn.Module, optimizer: Any) -> None:
        self.model, self.optimizer = model, optimizer
        model.register_forward_pre_hook(self._note_batch, with_kwargs=True)
        stop_saving()

    def _note_batch(self, _: Any, args: Any, kwargs: Any) -> None:
        named = next((each for each in (kwargs, *args) if isinstance(each, Mapping) and "input_ids" in each), {})
        first = next((x for x in (named.get("input_ids"), *tree_leaves((args, kwargs))) if _is_batched(x)), None)
        if torch.is_grad_enabled() and first is not None:
            self.inputs = args, kwargs
            self.sizes.append(len(first))
            if first.dim() == 2 and not first.is_floating_point():
                self.longest = max(self.longest, first.shape[1])
                mask = named.get("attention_mask")
                # The sum stays on the device until the step has ended.
                self.tokens.append(
                    mask.count_nonzero() if _is_batched(mask) and mask.shape == first.shape else first.numel()
                )

    def backward(self, original: Callable[..., Any], owner: Any, loss: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        self.marks.append(("forward_s", self.meter.mark()))
        returned = original(owner, loss, *args, **kwargs)
        self.marks.append(("backward_s", self.meter.mark()))
        self.losses.append(loss.detach())
        return returned

    def end_step(self, applied: bool, norm: Any) -> None:
        self.marks.append(("optimizer_s", self.meter.mark()))
        self.ended += 1
        self._updates.append((applied, norm))
        if len(self._updates) == self.steps:
            self.ends.put((all(each for each, _ in self._updates), self._updates[0][1]))
            self.go.acquire()

    def hook_trainer(self) -> None:
        """Hook a Trainer, or a loop, whose engine accelerate drives."""
        around(accelerate.Accelerator, "backward")(self.backward)

        @around(accelerate.Accelerator, "prepare")
        def _prepared(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            made = original(*args, **kwargs)
            # Under FSDP2 it returns a list.
            for each in made if isinstance(made, tuple | list) else (made,):
                if isinstance(each, accelerate.optimizer.AcceleratedOptimizer):
                    self.optimizer = each.optimizer
                elif isinstance(each, torch.nn.Module) and self.model is None:
                    self.watch(each, self.optimizer)
            return made

        @around(accelerate.optimizer.AcceleratedOptimizer, "step")
        def _stepped(original: Callable[..., Any], optimizer: Any, *args: Any, **kwargs: Any) -> None:
            original(optimizer, *args, **kwargs)
            if self.losses and optimizer.gradient_state.sync_gradients:
                self.end_step(not optimizer.step_was_skipped, None)

    def hook_lightning(self, package: Any) -> None:
        around(package.strategies.Strategy, "backward")(self.backward)

        @around(package.strategies.Strategy, "training_step")
        def _batch(original: Callable[..., Any], strategy: Any, *args: Any, **kwargs: Any) -> Any:
            if self.model is None:
                self.model, self.optimizer = strategy.lightning_module, strategy.optimizers[0]
                stop_saving()
            self._note_batch(None, args, kwargs)
            return original(strategy, *args, **kwargs)

        @around(package.core.optimizer.LightningOptimizer, "step")
        def _stepped(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            returned = original(*args, **kwargs)
            self.end_step(True, None)
            return returned


def _is_batched(value: Any) -> TypeGuard[torch.Tensor]:
    return isinstance(value, torch.Tensor) and value.dim() > 0
