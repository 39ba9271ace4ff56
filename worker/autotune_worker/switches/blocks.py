"""Finds the blocks that a model repeats, which are what most switches act on."""

from torch import nn


def block_classes(model: nn.Module) -> tuple[str, ...]:
    """Return the names of the layers that the model repeats."""
    listed = {name for module in model.modules() for name in getattr(module, "_no_split_modules", None) or ()}
    stacks = nn.ModuleList if hasattr(model, "config") else nn.ModuleList | nn.Sequential
    layers = [layer for each in model.modules() if isinstance(each, stacks) for layer in each.children()]
    # The model's own list may be missing, or may name an embedding whose weight the output shares.
    candidates = listed & {type(layer).__name__ for layer in layers} or {
        type(layer).__name__
        for layer in layers
        if list(layer.children()) and not isinstance(layer, nn.ModuleList | nn.ModuleDict | nn.Sequential)
    }
    return tuple(sorted({type(block).__name__ for block in blocks_of(model, tuple(candidates))}))


def blocks_of(model: nn.Module, classes: tuple[str, ...]) -> list[nn.Module]:
    """Return the outermost modules of these classes, in order."""
    if type(model).__name__ in classes:
        return [model]
    return [block for child in model.children() for block in blocks_of(child, classes)]
