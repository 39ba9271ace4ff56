"""Learns about this machine and a job's model, without a server and without importing torch."""

import json
import subprocess
import sys
from typing import Any

from autotune.cards import exact_card
from autotune.errors import BadInput, Failure
from autotune.facts import Facts, Machine, ModelFacts
from autotune.knobs import NEWER_KNOBS
from autotune.processes import die_with_parent
from autotune.protocol import Registration
from autotune.spec import Job

_UNLIMITED_GIB = 1e6


def ask_worker(question: str, argument: Any, timeout_s: float | None = None) -> Any:
    """Ask in a child process, since only the worker's package knows torch and the cards."""
    child = subprocess.run(
        [sys.executable, "-P", "-m", "autotune_worker.query", question, *([str(timeout_s)] if timeout_s else [])],
        input=json.dumps(argument),
        capture_output=True,
        text=True,
        preexec_fn=die_with_parent,
    )
    if child.returncode:
        raise Failure(f"the probe failed: {(child.stdout[-1500:] + child.stderr)[-4000:]}")
    reply = json.loads(child.stdout.splitlines()[-1])
    if "bad_input" in reply:
        raise BadInput(*reply["bad_input"])
    return reply["answer"]


def local_workers(ranks_per_device: int = 1) -> dict[str, Registration]:
    """Return what a worker here would register for each kind of device, the default first."""
    return {device: Registration(**each) for device, each in ask_worker("machines", ranks_per_device).items()}


def probe_facts(job: Job) -> Facts:
    machine, data = assumed_machine(job), job.model_dump(mode="json", exclude_unset=True, exclude={"baseline"})
    return Facts(model=ModelFacts.model_validate(ask_worker("model", data)), machine=machine)


def _card_memory_gib(job: Job) -> float:
    cap = job.hardware.memory_gib
    if card := job.hardware.card:
        return min(card.memory_gib, cap or card.memory_gib)
    if cap and not job.hardware.gpu:
        return cap
    try:
        whole = exact_card(job.hardware.gpu or "H100").memory_gib
    except BadInput:
        if cap:
            return cap
        raise
    return min(whole, cap or whole)


def assumed_machine(job: Job) -> Machine:
    """Return the card that the job names, else this machine's, else an H100."""
    hardware = job.hardware
    sized = hardware.memory_gib or hardware.card
    if not (hardware.gpu or sized) and (here := local_workers().get(hardware.device)):
        return here.machine
    memory = _card_memory_gib(job)
    return Machine(
        device=hardware.device,
        name=hardware.gpu or (f"{memory:g} GiB device" if sized else "H100 (assumed)"),
        devices=hardware.devices_per_node,
        memory_gib=memory,
        free_gib=memory * (hardware.devices_per_node if hardware.device == "cpu" else 1),
        host_memory_gib=_UNLIMITED_GIB,
        cores=hardware.devices_per_node,
        precisions=(job.precision,),
        knobs=tuple(NEWER_KNOBS),
    )
