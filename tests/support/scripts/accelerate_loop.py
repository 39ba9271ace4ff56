"""A plain loop on accelerate."""

import argparse
import os
import time

import torch
from accelerate import Accelerator
from transformers import AutoModelForCausalLM

parser = argparse.ArgumentParser()
parser.add_argument("--batch_size", type=int, default=1)
parser.add_argument("--grad_accum", type=int, default=4)
parser.add_argument("--clip", type=float, default=0.5)
parser.add_argument("--samples", type=int, default=4000)
parser.add_argument("--pause", type=float, default=0, help="seconds that each pass waits")
own = parser.parse_args()
accelerator = Accelerator(gradient_accumulation_steps=own.grad_accum)
model = AutoModelForCausalLM.from_pretrained("checkpoint")
rows = [{"input_ids": row, "labels": row} for row in torch.randint(512, (own.samples, 32))]
loader = torch.utils.data.DataLoader(rows, batch_size=own.batch_size)
model, optimizer, loader = accelerator.prepare(model, torch.optim.AdamW(model.parameters()), loader)
steps = 0
for batch in loader:
    with accelerator.accumulate(model):
        time.sleep(own.pause)
        accelerator.backward(model(**batch).loss)
        if accelerator.sync_gradients:
            accelerator.clip_grad_norm_(model.parameters(), own.clip)
            steps += 1
        optimizer.step()
        optimizer.zero_grad()
accelerator.print(f"{steps} steps of {len(batch['labels'])} in {type(model).__name__}", flush=True)
accelerator.wait_for_everyone()
os._exit(0)
