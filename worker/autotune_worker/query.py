"""Answers the `autotune` command's questions about this machine or a model: JSON in, a line of JSON out."""

import json
import sys
from typing import Any

from autotune.errors import BadInput
from autotune.spec import Job
from autotune.values import Device
from autotune_worker.node import machine


def _machines(ranks_per_device: int) -> dict[str, Any]:
    """Return what a worker here would register for each kind of device, the default first."""
    devices: list[Device] = [machine.default_device(), "cpu"]
    return {each: machine.registration(machine.describe(each, ranks_per_device)).model_dump() for each in devices}


def _model(job: dict[str, Any]) -> dict[str, Any]:
    from autotune_worker.probe import probe_model

    return probe_model(Job.model_validate(job)).model_dump(mode="json")


if __name__ == "__main__":
    questions: dict[str, Any] = {"machines": _machines, "model": _model}
    try:
        reply = {"answer": questions[sys.argv[1]](json.load(sys.stdin))}
    except BadInput as error:
        reply = {"bad_input": (error.field, error.message)}
    # On a line of its own, whatever the user's code has printed.
    print(f"\n{json.dumps(reply)}")
