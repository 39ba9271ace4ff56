"""`autotune estimate` gives the likely best config and the memory of each candidate, with no GPU."""

import shlex
from collections.abc import Callable, Hashable
from typing import Annotated

import typer

from autotune import api
from autotune.cli import display
from autotune.cli.answer import show_headline, show_memory
from autotune.cli.options import Gpus, JobFile, on_gpus
from autotune.command import NOTHING_FITS
from autotune.cost.speed import LIKELY_RANGE
from autotune.knobs import Config
from autotune.report.summary import Figure, Memory, roughly
from autotune.report.words import batch_in_words, batch_legend, in_words
from autotune.result import CandidateEstimate, Estimates, Projection
from autotune.trial import Fidelity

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
    gpu: Annotated[str | None, typer.Option(help="The card, such as H100. Default: the job's.")] = None,
    details: Annotated[bool, typer.Option("--details", help="Add the memory of every kind of config.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Every candidate.")] = False,
) -> None:
    """Estimate the best config, and each candidate's memory. Needs no GPU and runs no trial."""
    found = api.estimate(on_gpus(job_file, gpus), gpu)
    if as_json:
        print(found.model_dump_json(indent=2))
    else:
        _show(found, shlex.join(["autotune", "run", str(job_file), *["--gpus", str(gpus)] * bool(gpus)]), details)
    raise typer.Exit(NOTHING_FITS if found.explanation else 0)


def _show(found: Estimates, command: str, details: bool) -> None:
    display.say(f"{found.parameters:,} parameters on {found.ranks} x {found.device}. No trial was run.", "dim")
    if found.baseline:
        _show_own(found.baseline, found)
    if best := found.recommended:
        _show_best(best, found, details)
    else:
        display.heading("Nothing fits")
        for line in (found.explanation or "").splitlines():
            display.paragraph(line)
    display.heading("The best of each method")
    rows = (
        (
            each.config.label,
            roughly(each.tokens_per_s or 0) if each.fits else "",
            *(display.figure(size, 1) for size in (each.peak_memory_gib, each.host_memory_gib)),
            "yes" if each.fits else "no",
        )
        for each in _best_of_each(found, lambda config: config.family)
    )
    display.aligned(("Config", ">Tokens/s", ">Peak GiB", ">Host GiB", "Fits"), rows)
    if not best:
        display.paragraph(batch_legend(found.candidates[0].config), "dim")
    if details:
        _show_terms(found)
    print()
    for warning in found.warnings:
        display.paragraph(f"Warning: {warning}", "yellow", indent="")
    if best:
        display.say(f"To measure it and get its files: {command}")
    display.say("--details adds the memory of every kind of config, and --json lists every candidate.", "dim")


def _show_own(own: CandidateEstimate, found: Estimates) -> None:
    display.heading(f"Your config should {'fit' if own.fits else 'not fit'}: {own.config.label}")
    memory = f"{own.peak_memory_gib:.1f} of {found.limit_gib:.1f} GiB allowed"
    if own.fits:
        display.paragraph(f"It needs an estimated {memory}, and trains at {roughly(own.tokens_per_s or 0)} tokens/s.")
    elif own.peak_memory_gib <= found.limit_gib:
        display.paragraph(f"It needs an estimated {own.host_memory_gib:.1f} GiB of each node's host memory.")
    else:
        name, size = max(own.terms_gib.items(), key=lambda term: term[1])
        display.paragraph(f"It needs an estimated {memory}. The largest part is {name.replace('_', ' ')}, {size:.1f}.")


def _whole_run(run: Projection, fidelity: Fidelity) -> list[Figure]:
    def likely(amount: float) -> str:
        return " to ".join(f"{amount / share:,.2f}" for share in reversed(LIKELY_RANGE))

    figures = [Figure("Whole run", f"{run.hours:,.2f}", f"hours of steps (likely {likely(run.hours)})", fidelity)]
    if run.cost:
        figures.append(Figure("Cost", f"{run.cost:,.2f}", f"(likely {likely(run.cost)})", fidelity))
    return figures


def _show_best(best: CandidateEstimate, found: Estimates, details: bool) -> None:
    speed = best.tokens_per_s or 0
    likely = " to ".join(roughly(speed * share).lstrip("~") for share in LIKELY_RANGE)
    figures = (
        Figure("Speed", roughly(speed), f"tokens/s (likely {likely})", found.fidelity),
        Figure("Memory", f"{best.peak_memory_gib:.1f}", f"of {found.limit_gib:.1f} GiB allowed", found.fidelity),
        *(_whole_run(found.projection, found.fidelity) if found.projection else ()),
    )
    show_headline(f"Likely the fastest that fits: {in_words(best.config)}", batch_in_words(best.config), figures)
    print()
    rest = {
        "fragmentation": best.peak_memory_gib - best.allocated_gib - best.outside_gib,
        "outside_the_allocator": best.outside_gib,
    }
    show_memory(Memory.of(best.terms_gib | rest, ""), details=details)


def _best_of_each(found: Estimates, kind: Callable[[Config], Hashable]) -> list[CandidateEstimate]:
    """Return the fastest candidate that fits of each kind, or else its smallest. The best come first."""

    def rank(each: CandidateEstimate) -> tuple[bool, float, float]:
        return not each.fits, -(each.tokens_per_s or 0) * each.fits, each.peak_memory_gib

    bests: dict[Hashable, CandidateEstimate] = {}
    for each in sorted(found.candidates, key=rank):
        bests.setdefault(kind(each.config), each)
    return list(bests.values())


def _shape(config: Config) -> Hashable:
    offload = config.offload_optimizer, config.offload_param, config.partly_offloaded, config.on_nvme
    return config.family, config.activation_checkpointing, offload


def _show_terms(found: Estimates) -> None:
    display.heading("Estimated GiB at the peak, for the best of each kind of config")
    rows = []
    for each in _best_of_each(found, _shape):
        sizes = (*map(each.terms_gib.get, _TERMS), each.peak_memory_gib, each.host_memory_gib)
        rows.append((each.config.label, *(display.figure(size, 1) for size in sizes), "yes" if each.fits else "no"))
    display.aligned(("Config", *(f">{name}" for name in (*_TERMS.values(), "Peak", "Host")), "Fits"), rows)
    display.paragraph("Peak adds fragmentation and what lies outside the allocator. Host is for a whole node.", "dim")
