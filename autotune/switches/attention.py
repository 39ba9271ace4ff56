"""Declares the attention with which a transformers model trains."""

from typing import Literal

from autotune.declarations import Context, Knob

IMPLEMENTATIONS = {"flex": "flex_attention"}
"""transformers' names, where they differ from the knob's values."""
FLASH_PACKAGES = {"flash_attention_2": "flash-attn", "flash_attention_3": "flash-attn-3"}


def _values(context: Context) -> tuple[str, ...]:
    attention = context.model.switches.attention
    if not (attention and context.tries_kernels) or context.job.model.attention:
        return ()
    # SDPA computes all of a window's mask, and these skip what lies outside it.
    faster = ["flash_attention_3", "flex", "flash_attention_2"] if attention.sliding_share else ["flash_attention_3"]
    if attention.own == "eager":
        faster.append("sdpa")
    return *(name for name in faster if IMPLEMENTATIONS.get(name, name) != attention.own), "auto"


def _obstacle(name: str, context: Context) -> str | None:
    attention, job = context.model.switches.attention, context.job
    if job.model.attention:
        return "a job without model.attention, which pins it"
    if not attention or name not in attention.supported:
        return "a causal model that computes the same with it"
    if name != "sdpa" and context.machine.device != "cuda":
        return "a GPU"
    if name in FLASH_PACKAGES and (FLASH_PACKAGES[name] not in context.machine.packages or job.precision == "fp32"):
        return f"{FLASH_PACKAGES[name]} on the worker, and bf16 or fp16"
    return None


KNOB = Knob(
    "attention",
    Literal["auto", "sdpa", "flex", "flash_attention_2", "flash_attention_3"],
    "Train with the model's own attention (`auto`), `sdpa`, `flex`, or an installed flash attention. It needs edits.",
    raised="Attention is faster this way here",
    lowered="Attention is faster this way here",
    values=_values,
    obstacle=_obstacle,
    leaner="larger",
    default="auto",
    kernel=True,
    effect=0.06,
    setting="attention",
    label=lambda name: f"{name.replace('_attention_', ' ')} attention",
    edits=lambda name: name != "auto",
    by_launch=True,
    requires=lambda name: (FLASH_PACKAGES[name],) if name in FLASH_PACKAGES else (),
)
