"""A TRL script with flags of its own, which makes its config in Python."""

import argparse

from datasets import Dataset
from trl import DPOConfig, DPOTrainer

parser = argparse.ArgumentParser()
parser.add_argument("--batch-size", type=int, default=1)
parser.add_argument("--accumulation", type=int, default=4)
own = parser.parse_args()
rows = [{"prompt": f"Count {number}: ", "chosen": "one two", "rejected": "two"} for number in range(200)]
config = DPOConfig(
    per_device_train_batch_size=own.batch_size,
    gradient_accumulation_steps=own.accumulation,
    max_length=48,
    max_steps=3,
    use_cpu=True,
    bf16=False,
)
DPOTrainer("checkpoint", args=config, train_dataset=Dataset.from_list(rows)).train()
