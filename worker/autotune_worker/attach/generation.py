"""Trainers that generate their own samples, as in GRPO: what the probe reads of them, and what a trial does to them."""

import copy
import math
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch.utils.data import DataLoader

from autotune.errors import BadInput
from autotune.patching import around
from autotune_worker.attach.lengths import Longest, longest_sample
from autotune_worker.trial.observer import Observer


def refuse_vllm(arguments: Any) -> None:
    if getattr(arguments, "use_vllm", False):
        reason = "a trial would start vLLM, or send its weights to your vLLM server"
        raise BadInput("model.command", f"the command generates with vLLM, which Autotune cannot tune: {reason}")


def cycle_steps(arguments: Any) -> int:
    """Return the optimizer steps after which generation and updates repeat, or 0 for a trainer that never generates."""
    if not getattr(arguments, "num_generations", None):
        return 0
    accumulation = arguments.gradient_accumulation_steps
    passes = getattr(arguments, "steps_per_generation", accumulation) * getattr(arguments, "num_iterations", 1)
    return int(passes // math.gcd(passes, accumulation))


def longest_with_completion(trainer: Any) -> Longest:
    tokenizer = getattr(trainer.processing_class, "tokenizer", trainer.processing_class)

    def tokenised(rows: list[dict[str, Any]]) -> torch.Tensor:
        prompt = rows[0]["prompt"]
        if not isinstance(prompt, str):
            prompt = tokenizer.apply_chat_template(prompt, add_generation_prompt=True, tokenize=False)
        return torch.tensor([tokenizer(prompt)["input_ids"]])

    prompts = longest_sample(DataLoader(trainer.train_dataset, collate_fn=tokenised), 1)
    return prompts._replace(tokens=prompts.tokens + trainer.args.max_completion_length)


def observe(observer: Observer, seq_len: int, is_stretched: Callable[[], bool]) -> None:
    """Time generation apart. Stretched completions never end early, and bring each row to the longest that can come."""

    @around(transformers.GenerationMixin, "generate")
    def _(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if is_stretched() and kwargs.keys() >= {"input_ids", "generation_config"}:
            kwargs["generation_config"] = config = copy.copy(kwargs["generation_config"])
            config.max_new_tokens = max(seq_len - kwargs["input_ids"].shape[1], config.max_new_tokens)
            config.min_new_tokens = config.max_new_tokens
        with observer.phase("generation_s"):
            return original(*args, **kwargs)

    @around(transformers.GenerationMixin, "generate_batch")
    def _(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with observer.phase("generation_s"):
            return original(*args, **kwargs)
