"""A user's own scripts, and jobs that name them."""

from autotune.jobs.parse import parse_job
from tests.support.jobs import tiny_job

TRAINER = ["train.py", "--checkpoint", "checkpoint", "--seq_len", 32, "--save_steps", 1, "--max_steps", 3]
BARE = ["bare.py", "--deepspeed_config", "{config}"]
BARE_SCRIPT = """
import argparse, deepspeed, torch
parser = deepspeed.add_config_arguments(argparse.ArgumentParser())
parser.add_argument("--batch", type=int)
parser.add_argument("--steps", type=int, default=1000)
arguments = parser.parse_args()
torch.distributed.init_process_group("gloo")
model = torch.nn.Sequential(torch.nn.Linear(16, 64), torch.nn.ReLU(), torch.nn.Linear(64, 1))
engine, *_ = deepspeed.initialize(arguments, model, torch.optim.AdamW(model.parameters()))
try:
    for step in range(arguments.steps):
        loss = engine(torch.randn(arguments.batch or engine.train_micro_batch_size_per_gpu(), 16)).square().mean()
        engine.backward(loss)
        engine.step()
        engine.save_checkpoint("checkpoints")
finally:
    torch.save(model.state_dict(), "last.pt")
"""


def own_job(folder, training=None, hardware=None, search=None, **model):
    sections = {"training": training or {}, "hardware": hardware or {}, "search": search or {}}
    return parse_job(tiny_job(model={**model, "folder": str(folder)}, **sections))


def files(folder):
    return {path for path in folder.rglob("*") if "__pycache__" not in path.parts}
