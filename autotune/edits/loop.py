"""Applies an answer's edits to a training loop of the user's own, at its DataLoader and its model's first pass."""

import os
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from autotune.patching import around
from autotune.protocol import Edits


def trains(module: torch.nn.Module) -> bool:
    return torch.is_grad_enabled() and any(parameter.requires_grad for parameter in module.parameters())


def _set_workers(rows: int, settings: dict[str, Any]) -> None:
    """Only the loader that trials timed is changed. It is known by the size of its data set."""

    @around(DataLoader, "__iter__")
    def _(original: Callable[..., Any], loader: Any) -> Any:
        dataset = loader.dataset
        if not isinstance(dataset, IterableDataset) and hasattr(dataset, "__len__") and len(dataset) == rows:
            loader.num_workers = settings["dataloader_num_workers"]
            loader.prefetch_factor = settings["dataloader_prefetch_factor"]
        return original(loader)


def _compile_blocks(classes: tuple[str, ...]) -> None:
    """They are compiled in place, so the saved weights keep their names."""

    def before_pass(model: torch.nn.Module, _: Any) -> None:
        if trains(model):
            handle.remove()
            for block in model.modules():
                if type(block).__name__ in classes:
                    block.compile()

    handle = torch.nn.modules.module.register_module_forward_pre_hook(before_pass)


def _check_ranks(tuned: int) -> None:
    @around(torch.distributed, "init_process_group")
    def _(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if (ranks := int(os.environ.get("WORLD_SIZE", tuned))) != tuned:
            problem = f"the answer was tuned for {tuned} devices, and this run uses {ranks}"
            raise SystemExit(f"Error: {problem}; tune it again on these")
        return original(*args, **kwargs)


def attach(edits: Edits) -> None:
    assert edits.loop
    _check_ranks(edits.ranks)
    if edits.arguments and edits.loop.rows:
        _set_workers(edits.loop.rows, edits.arguments)
    if edits.knobs.get("compile"):
        _compile_blocks(edits.loop.blocks)
