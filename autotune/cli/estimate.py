"""`autotune estimate`: memory per candidate, with no GPU."""

import itertools
import json
from typing import Annotated, Any

import typer

from autotune.cli import display
from autotune.command import NOTHING_FITS
from autotune.cost.cards import CARDS, find_card
from autotune.cost.memory import fits
from autotune.errors import BadInput
from autotune.facts import Facts, Machine, ModelFacts
from autotune.jobs.loading import JobFile, ask_worker, load_job
from autotune.jobs.parse import parse_job
from autotune.protocol import Registration
from autotune.report.suggestions import explain_infeasible
from autotune.search.candidates import Candidate, Candidates
from autotune.spec import Job

_LISTED_WHOLE = 500
_UNLIMITED_GIB = 1e6
_TERMS = {
    "weights": "Weights",
    "gradients": "Grads",
    "optimizer_state": "Optim",
    "activations": "Activ",
    "logits": "Logits",
    "buckets": "Buckets",
    "gathered_parameters": "Gather",
    "temporaries": "Temp",
}


def estimate(
    job_file: JobFile, as_json: Annotated[bool, typer.Option("--json", help="Every candidate.")] = False
) -> None:
    """Estimate each candidate's memory. Needs no GPU and runs no trial."""
    data = load_job(job_file)
    job = parse_job(data)
    machine = assumed_machine(job)
    candidates = Candidates(job, Facts(model=ModelFacts.model_validate(ask_worker("model", data)), machine=machine))
    configs = list(itertools.islice(candidates.space.everything(), _LISTED_WHOLE + 1))
    listed = [candidates[config] for config in configs] if len(configs) <= _LISTED_WHOLE else candidates.starts
    fitting = {each for each in listed if fits(each.memory, job, machine)}
    explanation = None if fitting else explain_infeasible(candidates)
    if as_json:
        about = {"fidelity": "estimated", "device": machine.name, "limit_gib": round(candidates.limit_gib, 3)}
        about |= {"parameters": candidates.facts.model.parameters, "explanation": explanation}
        print(json.dumps({**about, "candidates": [_entry(each, each in fitting) for each in listed]}, indent=2))
    else:
        _show(candidates, listed, fitting)
        if explanation:
            display.say(explanation)
    raise typer.Exit(0 if fitting else NOTHING_FITS)


def assumed_machine(job: Job) -> Machine:
    """The card that the job names, else this machine's, else an H100."""
    hardware = job.hardware
    here = ask_worker("machines", 1).get(hardware.device)
    if here and not (hardware.gpu or hardware.memory_gib):
        return Registration.model_validate(here).machine
    card = find_card(hardware.gpu or "H100")
    memory = (
        min(card.memory_gib, hardware.memory_gib or card.memory_gib) if card and hardware.gpu else hardware.memory_gib
    )
    if not (memory := memory or (card and card.memory_gib)):
        raise BadInput(
            "hardware.gpu",
            f"hardware.gpu is {hardware.gpu}, whose memory is not known; add memory_gib, or use {', '.join(CARDS)}",
        )
    return Machine(
        device=hardware.device,
        name=hardware.gpu or (f"{memory:g} GiB device" if hardware.memory_gib else "H100 (assumed)"),
        devices=hardware.devices_per_node,
        memory_gib=memory,
        free_gib=memory * (hardware.devices_per_node if hardware.device == "cpu" else 1),
        host_memory_gib=_UNLIMITED_GIB,
        cores=hardware.devices_per_node,
        precisions=(job.precision,),
    )


def _entry(candidate: Candidate, fit: bool) -> dict[str, Any]:
    memory = candidate.memory
    names = ("allocated_gib", "peak_memory_gib", "outside_gib", "host_memory_gib", "nvme_gib")
    return {
        "config": candidate.config.model_dump(),
        **{name: round(getattr(memory, name), 4) for name in names},
        "fits": fit,
        "terms_gib": {name: round(size, 4) for name, size in memory.terms.items()},
    }


def _show(candidates: Candidates, listed: list[Candidate], fitting: set[Candidate]) -> None:
    groups: dict[Any, list[Candidate]] = {}
    for each in listed:
        config = each.config
        key: tuple[Any, ...] = (
            config.family,
            config.offload_optimizer,
            config.offload_param,
            config.activation_checkpointing,
        )
        key += config.partly_offloaded, config.on_nvme
        groups.setdefault(key, []).append(each)
    rows = []
    for _, group in sorted(groups.items(), key=lambda item: item[0]):
        each = max(
            (each for each in group if each in fitting),
            key=lambda each: (each.config.micro_batch, -each.memory.host_memory_gib),
            default=min(group, key=lambda each: each.memory.allocated_gib),
        )
        memory = each.memory
        sizes = (*map(memory.terms.get, _TERMS), memory.peak_memory_gib, memory.host_memory_gib)
        rows.append(
            (each.config.label, *(display.figure(size, 1) for size in sizes), "yes" if each in fitting else "no")
        )
    display.table(("Config", *(f">{name}" for name in (*_TERMS.values(), "Peak", "Host")), "Fits"), rows)
    facts, ranks = candidates.facts, candidates.job.hardware.ranks
    display.say(
        f"Estimated GiB at the peak, for {facts.model.parameters:,} parameters on {ranks} x {facts.machine.name}, "
        f"against a limit of {candidates.limit_gib:.1f}. Each row has the largest micro-batch that fits; --json lists "
        "the rest. Peak adds fragmentation and what lies outside the allocator. Host is for a whole node."
    )
