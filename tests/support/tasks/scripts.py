"""Watches a script's trial inside real rank processes."""

from autotune_worker.training.stepper import Stepper
from autotune_worker.user_code.script import around

from autotune_worker import tasks
from autotune_worker.training import script_loop
from autotune_worker.training.meters import CpuMeter


def trial_noting_pauses(rank, argument):
    """A real trial, whose first rank writes "s" to the file for each step, and a space for each wait for the device."""
    assignment, file = argument
    # However slow the machine is, its steps count as short.
    script_loop._BURST_S = 1000
    notes = file.open("w") if rank.index == 0 else None
    around(Stepper, "end_step")(lambda end, *given: print(end="s", file=notes, flush=True) or end(*given))
    CpuMeter.wait = lambda _: print(end=" ", file=notes, flush=True)
    return tasks.trial(rank, assignment)
