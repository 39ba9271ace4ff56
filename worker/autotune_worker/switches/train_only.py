"""Freezes all of a model but some of its blocks."""

from typing import Any

from autotune.errors import BadInput, suggest
from autotune.spec.model import TrainOnly
from autotune_worker.switches.blocks import block_classes, blocks_of
from autotune_worker.switches.step import StepInputs


def _chosen(blocks: list[Any], wanted: TrainOnly) -> list[Any]:
    if wanted.at != "intervals":
        return blocks[-wanted.blocks :] if wanted.at == "end" else blocks[: wanted.blocks]
    stride, left_over = divmod(len(blocks), wanted.blocks)
    if left_over or not stride:
        field = "model.train_only.blocks"
        raise BadInput(field, f"{field} is {wanted.blocks}, but must divide the model's {len(blocks)} blocks")
    return blocks[stride - 1 :: stride]


def _named(modules: list[tuple[str, Any]], names: tuple[str, ...], field: str) -> list[Any]:
    known = {name for name, _ in modules}
    if unknown := [name for name in names if name not in known]:
        raise BadInput(field, f"{field} holds {unknown[0]}, which this model lacks there; {suggest(unknown[0], known)}")
    return [module for name, module in modules if name in names]


def apply(model: Any, inputs: StepInputs) -> Any:
    if not (wanted := inputs.job.model.train_only):
        return model
    classes = block_classes(model)
    parts = _chosen(blocks_of(model.get_decoder(), classes), wanted)
    if wanted.modules:
        children = [each for block in parts for each in block.named_children()]
        parts = _named(children, wanted.modules, "model.train_only.modules")
    inner = {each for block in blocks_of(model, classes) for each in block.modules()}
    outer = [(name.rpartition(".")[2], each) for name, each in model.named_modules() if name and each not in inner]
    parts += _named(outer, wanted.train_also, "model.train_only.train_also")
    trained = {parameter for part in parts for parameter in part.parameters() if parameter.requires_grad}
    for parameter in model.parameters():
        parameter.requires_grad_(parameter in trained)
    for parameter in trained:
        parameter.data = parameter.data.to(inputs.trainable_dtype)
    return model
