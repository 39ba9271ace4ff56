"""`autotune estimate` gives the memory of each candidate, with no GPU."""

from typing import Annotated

import typer

from autotune import api
from autotune.cli import display
from autotune.cli.options import Gpus, JobFile, on_gpus
from autotune.command import NOTHING_FITS
from autotune.result import CandidateEstimate, Estimates

_TERMS = {
    "weights": "Weights",
    "gradients": "Grads",
    "optimizer_state": "Optim",
    "activations": "Activ",
    "logits": "Logits",
    "buckets": "Buckets",
    "gathered_parameters": "Gather",
    "temporaries": "Temp",
    "reference_model": "Ref",
}


def estimate(
    job_file: JobFile,
    gpus: Gpus = None,
    as_json: Annotated[bool, typer.Option("--json", help="Every candidate.")] = False,
) -> None:
    """Estimate each candidate's memory. Needs no GPU and runs no trial."""
    found = api.estimate(on_gpus(job_file, gpus))
    if as_json:
        print(found.model_dump_json(indent=2))
    else:
        _show(found)
        for warning in found.warnings:
            display.say(f"Warning: {warning}", "yellow")
    raise typer.Exit(NOTHING_FITS if found.explanation else 0)


def _show(found: Estimates) -> None:
    groups: dict[tuple[object, ...], list[CandidateEstimate]] = {}
    for each in found.candidates:
        config = each.config
        shape = config.family, config.offload_optimizer, config.offload_param, config.activation_checkpointing
        groups.setdefault((*shape, config.partly_offloaded, config.on_nvme), []).append(each)
    rows = []
    for _, group in sorted(groups.items(), key=lambda item: item[0]):
        each = max(
            (each for each in group if each.fits),
            key=lambda each: (each.config.micro_batch, -each.host_memory_gib),
            default=min(group, key=lambda each: each.allocated_gib),
        )
        sizes = (*map(each.terms_gib.get, _TERMS), each.peak_memory_gib, each.host_memory_gib)
        rows.append((each.config.label, *(display.figure(size, 1) for size in sizes), "yes" if each.fits else "no"))
    display.table(("Config", *(f">{name}" for name in (*_TERMS.values(), "Peak", "Host")), "Fits"), rows)
    display.say(
        f"Estimated GiB at the peak, for {found.parameters:,} parameters on {found.ranks} x {found.device}, "
        f"against a limit of {found.limit_gib:.1f}. Each row has the largest micro-batch that fits; --json lists "
        "the rest. Peak adds fragmentation and what lies outside the allocator. Host is for a whole node."
    )
    if found.explanation:
        display.say(found.explanation)
