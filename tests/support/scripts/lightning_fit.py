"""A Lightning script."""

import argparse

import lightning
import torch
from transformers import AutoModelForCausalLM


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = AutoModelForCausalLM.from_pretrained("checkpoint").train()

    def training_step(self, batch, _):
        return self.model(**batch).loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


parser = argparse.ArgumentParser()
parser.add_argument("--batch_size", type=int, default=1)
parser.add_argument("--accumulate", type=int, default=4)
own = parser.parse_args()
rows = [{"input_ids": row, "labels": row} for row in torch.randint(512, (32, 32))]
trainer = lightning.Trainer(max_epochs=1, accumulate_grad_batches=own.accumulate, gradient_clip_val=1.0)
trainer.fit(Module(), torch.utils.data.DataLoader(rows, batch_size=own.batch_size))
print(f"{trainer.global_step} steps of {own.batch_size} on {trainer.world_size} ranks", flush=True)
