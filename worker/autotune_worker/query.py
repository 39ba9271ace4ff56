"""Answers the `autotune` command's questions about this machine or a model: JSON in, a line of JSON out."""

import faulthandler
import json
import sys
from typing import Any

from autotune.errors import BadInput
from autotune.spec import Job
from autotune.values import Device
from autotune_worker import doctor
from autotune_worker.node import machine


def _machines(ranks_per_device: int) -> dict[str, Any]:
    """Return what a worker here would register for each kind of device, the default first."""
    devices: list[Device] = [machine.default_device(), "cpu"]
    return {each: machine.registration(machine.describe(each, ranks_per_device)).model_dump() for each in devices}


def _model(job: dict[str, Any]) -> dict[str, Any]:
    from autotune_worker.probe import probe_model

    return probe_model(Job.model_validate(job)).model_dump(mode="json")


def _script(job: dict[str, Any]) -> dict[str, Any]:
    from autotune_worker.probe.script import watch_script

    return watch_script(Job.model_validate(job))[1].model_dump(mode="json")


def _doctor(_: None) -> list[dict[str, Any]]:
    return [each._asdict() for each in doctor.checks()]


if __name__ == "__main__":
    questions: dict[str, Any] = {"machines": _machines, "model": _model, "script": _script, "doctor": _doctor}
    for timeout_s in sys.argv[2:]:
        # A user's code that hangs ends here, with its stack.
        faulthandler.dump_traceback_later(float(timeout_s), exit=True)
    try:
        reply = {"answer": questions[sys.argv[1]](json.load(sys.stdin))}
    except BadInput as error:
        reply = {"bad_input": (error.field, error.message)}
    # On a line of its own, whatever the user's code has printed.
    print(f"\n{json.dumps(reply)}")
