"""Spells a config out for someone who has not met its short label."""

from autotune.knobs import Config


def _batch(config: Config) -> str:
    return f"{config.micro_batch} x {config.grad_accum}"


def in_words(config: Config) -> str:
    """Return the method and the notable knobs, without the two numbers that `batch_in_words` explains."""
    return ", ".join(part for part in config.label.split(", ") if part != _batch(config))


def batch_in_words(config: Config) -> str:
    samples = f"{config.micro_batch:,} sample{'s' * (config.micro_batch > 1)}"
    passes = f"{config.grad_accum:,} such passes make" if config.grad_accum > 1 else "one pass makes"
    return f'A rank takes {samples} at a time, and {passes} an optimizer step (written "{_batch(config)}").'


def batch_legend(config: Config | None = None) -> str:
    """Return the sentence that explains the two numbers in a label, with this config as its example."""
    example = _batch(config) if config else "8 x 4"
    return f'In a config, "{example}" is the micro-batch of one rank x the micro-batches in one optimizer step.'
