"""A training file with secrets, and a search for them."""

import base64
import re
from pathlib import Path

MARK = "FAKESECRET"
FILE = f"""model_name_or_path: model  # from https://me:{MARK}url@example.org/model
dataset_name: rows.jsonl
hub_token: 'hf_{MARK}alice'
env:
  WANDB_API_KEY: {MARK}wandb
pad_token: PAD
max_length: 64
per_device_train_batch_size: 1
gradient_accumulation_steps: 8
"""


def leaks(content):
    """A report holds its downloads in base64."""
    downloads = map(base64.b64decode, re.findall(rb"octet-stream;base64,([\w+/=]+)", content))
    return any(MARK.encode() in part for part in (content, *downloads))


def leaking_files(folder: Path):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file() and leaks(path.read_bytes())}
