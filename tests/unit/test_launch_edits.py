"""Edits reach only the trainer that was tuned, and leave its model as they found it."""

import copy
from contextlib import nullcontext

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, Trainer, TrainingArguments

from autotune import patching
from autotune.edits.attach import attach
from autotune.edits.compiled_blocks import compiled_blocks
from autotune.edits.model import edit
from autotune.protocol import Edits
from autotune.spec.presets import PRESETS

pytestmark = pytest.mark.slow
ROWS = [{"input_ids": [number + 1] * 8, "labels": [number + 1] * 8} for number in range(8)]


def tiny():
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(**PRESETS["tiny"]))


def arguments(folder, micro_batch):
    return TrainingArguments(folder, per_device_train_batch_size=micro_batch, use_cpu=True, max_steps=1)


def passes_of(own_arguments):
    """Train one step, and return the shape of each pass."""
    model, shapes = tiny(), []
    model.model.embed_tokens.register_forward_pre_hook(lambda _, args: shapes.append(tuple(args[0].shape)))
    Trainer(model, own_arguments, train_dataset=ROWS).train()
    assert model.config._attn_implementation == "sdpa"
    return shapes


@pytest.fixture
def attached():
    tuned = {"per_device_train_batch_size": 4}
    attach(Edits(knobs={"padding": "remove", "token_budget": 16}, arguments=tuned, ranks=1, seq_len=8))
    yield
    patching.undo()


def test_a_later_stage_trains_as_it_is_written(attached, tmp_path):
    assert passes_of(arguments(tmp_path, 1)) == [(1, 16), (1, 16)]
    assert passes_of(arguments(tmp_path, 3)) == [(3, 8)]


def test_a_later_stage_whose_arguments_were_overridden_is_refused(attached, tmp_path):
    first, second = arguments(tmp_path, 1), arguments(tmp_path, 3)
    passes_of(first)
    with pytest.raises(SystemExit, match="a second trainer"):
        passes_of(second)


def test_a_copy_of_a_compiled_model_runs_its_own_weights():
    model, ids = tiny().eval(), torch.arange(8)[None]
    with compiled_blocks(model), torch.no_grad():
        average = copy.deepcopy(model)
        before = average(ids).logits
        model.model.layers[0].mlp.down_proj.weight.add_(1)
        assert torch.equal(average(ids).logits, before) and not torch.equal(model(ids).logits, before)
    assert "forward" not in vars(model.model.layers[0])


def test_checkpointed_blocks_share_one_graph_for_all_lengths(monkeypatch):
    graphs = []
    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", lambda graph, *_, **__: graphs.append(graph) or graph)
    model = tiny().train()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    batches = [torch.randint(100, shape) for shape in ((2, 9), (3, 16), (5, 64))]

    def gradients():
        model.zero_grad()
        for ids in batches:
            model(ids, labels=ids, use_cache=False).loss.backward()
        return [parameter.grad for parameter in model.parameters()]

    eager = gradients()
    with compiled_blocks(model):
        torch.testing.assert_close(gradients(), eager)
    torch.compiler.reset()
    assert len(graphs) == 1


@pytest.mark.parametrize("compiled", [False, True])
def test_selective_checkpointing_runs_attention_once_and_keeps_the_gradients(monkeypatch, compiled):
    graphs, backend = [], torch._dynamo.lookup_backend("aot_eager")
    monkeypatch.setattr(
        "torch._inductor.compile_fx.compile_fx",
        lambda graph, inputs, **_: graphs.append(graph) or backend(graph, inputs),
    )
    model, ids = tiny().train(), torch.randint(100, (2, 16))
    model.gradient_checkpointing_enable({"use_reentrant": False})

    def backward():
        model.zero_grad()
        loss = model(ids, labels=ids, use_cache=False).loss
        with torch.profiler.profile() as profile:
            loss.backward()
        # A kept result is asked for too, but only a real one is computed from other operators.
        calls = [event for event in profile.events() if event.name.endswith("flash_attention_for_cpu")]
        recomputed = any(child.name == "aten::empty" for event in calls for child in event.cpu_children)
        return [parameter.grad for parameter in model.parameters()], recomputed

    own, recomputed = backward()
    edit(model, {"checkpoint_policy": "selective"})
    with compiled_blocks(model, keeps_attention=True) if compiled else nullcontext():
        backward()
        selective, still_recomputed = backward()
    torch.compiler.reset()
    torch.testing.assert_close(selective, own)
    assert (recomputed, still_recomputed, len(graphs)) == (True, False, compiled)
