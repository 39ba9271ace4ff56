"""Holds the lines of plain Python that every engine's training loop shares."""

from autotune.spec.job import Job

DTYPES = {"bf16": "torch.bfloat16", "fp16": "torch.float16", "fp32": "torch.float32"}
OPTIMIZERS = {
    "adamw": "torch.optim.AdamW(trainable, lr=learning_rate, weight_decay=0.0, fused=True)",
    "adam": "torch.optim.Adam(trainable, lr=learning_rate, fused=True)",
    "sgd": "torch.optim.SGD(trainable, lr=learning_rate)",
    "adafactor": "transformers.Adafactor(trainable, lr=learning_rate, scale_parameter=False, relative_step=False)",
}
TRAINABLE = "trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]"


def loss_line(job: Job, model: str) -> str:
    return f"loss = loss_of({model}, batch)" if job.model.factory else f"loss = {model}(**batch).loss"
