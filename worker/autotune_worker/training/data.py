"""Makes seeded random samples. Sample i of step s is the same under every config, whichever rank gets it."""

from typing import Any

import numpy as np
import torch

from autotune.facts import Architecture
from autotune.spec import Job
from autotune_worker.training.models import DTYPES
from autotune_worker.user_code import factory

Batch = dict[str, Any]

# Low ids are usually padding and other special tokens.
_FIRST_TOKEN = 4
_MASKED_SHARE = 0.15


def vocabulary(architecture: Architecture) -> int:
    """Return the size of the vocabulary, or 0 for a model that reads no tokens."""
    config = architecture.config
    return int(config.get("vocab_size") or config.get("text_config", {}).get("vocab_size", 0))


def make_batch(job: Job, architecture: Architecture, step: int, samples: range, *, typical: bool = False) -> Batch:
    source, target = job.lengths(typical=typical)
    if job.model.factory:
        seed = [job.search.seed, step, samples.start]
        return {"batch": factory.make_batch(seed, len(samples), source, DTYPES[job.precision])}
    size = vocabulary(architecture)
    low = _FIRST_TOKEN if size > _FIRST_TOKEN else 0
    rows = [np.random.default_rng([job.search.seed, step, i]).integers(low, size, source + target) for i in samples]
    tokens = torch.from_numpy(np.stack(rows))
    inputs = tokens[:, :source].contiguous()
    if architecture.kind == "encoder_decoder":
        labels = tokens[:, source:].contiguous()
    elif architecture.kind == "masked":
        # The same count in every sample, so that a mean over micro-batches is the mean over the step.
        labels = torch.where(torch.arange(source) % round(1 / _MASKED_SHARE) == 0, inputs, -100)
    else:
        labels = inputs.clone()
    return {"input_ids": inputs, "attention_mask": torch.ones_like(inputs), "labels": labels}
