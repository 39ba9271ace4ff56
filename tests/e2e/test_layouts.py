"""A download that divides the model or its sequences trains in a stock Trainer, with the layout that was promised."""

import pytest

from autotune.parallel import Layout
from autotune.processes import free_port
from tests.support.commands import launch_in
from tests.support.layouts import assert_trained_as_promised, hand_over, laid_out, named, probed


@pytest.mark.parametrize(
    ("model", "engine", "stage", "layout", "line"),
    [
        ("llama", "deepspeed", 3, Layout(2), "command"),
        ("llama", "deepspeed", 2, Layout(2), "accelerate_command"),
        ("experts", "deepspeed", 3, Layout(1, 1, 2), "accelerate_command"),
        ("tied", "deepspeed", 1, Layout(1, 2), "command"),
        ("experts", "fsdp", 3, Layout(1, 1, 2), "command"),
    ],
    ids=named,
)
def test_trainer_trains_and_saves_with_the_download(rig, tmp_path, model, engine, stage, layout, line):
    candidates = probed(rig, model, 2)
    launch = hand_over(candidates, laid_out(candidates, engine, stage, layout), tmp_path)
    command = getattr(launch, line).replace(" launch ", f" launch --main_process_port {free_port()} ")
    assert_trained_as_promised(launch_in(tmp_path, command), layout, 1e-3)
    assert list(tmp_path.glob("trainer_output/checkpoint-1/*"))
