"""A TRL training file for the `folder` fixture's checkpoint, and its data."""

import json

STEPS = 2
SFT = f"""# My run
model_name_or_path: checkpoint
dataset_name: data
output_dir: run
max_length: 32
max_steps: {STEPS}
use_cpu: true
bf16: false
per_device_train_batch_size: 1
gradient_accumulation_steps: 2
"""
DORA = f"{SFT}use_peft: true\nuse_dora: true\n"
TEXT = {"text": "Every row has the same few words."}


def write_rows(folder, row=TEXT, count=64):
    (folder / "data").mkdir(exist_ok=True)
    (folder / "data" / "train.jsonl").write_text(f"{json.dumps(row)}\n" * count)


def write_file(folder, text):
    (file := folder / "mine.yaml").write_text(text)
    return file
