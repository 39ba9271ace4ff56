"""Times a training script's own steps.

The script keeps the main thread, as it expects, and stands still after an optimizer step. The trial loop runs in
another thread and lets it take one step, or a few, at a time. When the loop has its result, the script never goes on.
"""

import copy
import math
import os
import statistics
import threading
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import accelerate
import torch
import transformers

from autotune.configs.paths import Data, leaves, put
from autotune.engines.registry import ENGINES
from autotune.facts import Architecture
from autotune.spec import Job
from autotune.trainers.exports import file_request
from autotune.trainers.loops import lightning_arguments, loop_environment
from autotune.trainers.script import trainer_settings
from autotune.trial import Outcome, Plan, Split
from autotune_worker.emulation import Peers
from autotune_worker.launch import rank as rank_process
from autotune_worker.launch.rank import Rank
from autotune_worker.node.machine import describe
from autotune_worker.training.group import total, worst
from autotune_worker.training.meters import Meter
from autotune_worker.training.runner import Runner, Setup
from autotune_worker.training.script_batches import stretch_first
from autotune_worker.training.stepper import Stepper
from autotune_worker.training.timing import Ended, Loop, Step
from autotune_worker.user_code import lightning
from autotune_worker.user_code.script import around, run_script, set_training_arguments

_WARM_UP_STEPS, _LEAST_TIMED_STEPS = 2, 2
# An epoch's last step may be short of samples. This many in a row mean that the script ignores the config.
_ODD_STEPS = 3
_BURST_S, _LONGEST_BURST = 0.5, 10
_SPARSE, _WORTH_PACKING = 0.7, 1.2


class ScriptLoop(Loop):
    def __init__(
        self, runner_type: type[Runner], stepper: Stepper, setup: Setup, plan: Plan, meter: Meter, peers: Peers | None
    ) -> None:
        super().__init__(setup, plan, meter, peers)
        self.runner_type = runner_type
        self.stepper, self.taken, self.script_ended = stepper, 0, False
        self.counted: dict[float, float] = {}
        """These are the real tokens of each step, on all ranks, by its seconds."""
        self.full_rate = 0.0
        """These are the tokens a second of the last stretched step."""
        self.burst = 1
        """This many steps run without a pause, and are timed as their mean."""
        script = setup.architecture.script
        # Trainer surely takes the micro-batch, but may put two sequences in a sample, or pack its samples into one.
        self.rows = None if script and script.trainer else setup.config.micro_batch

    def _warm_up(self) -> None:
        for _ in range(_WARM_UP_STEPS):
            step = self._applied_step(self.accum, 0)
            self.meter.cap(self.plan.limit_gib)
        # In real training the host prepares a batch while the GPU ends the step before, which a pause would prevent.
        # Only Trainer is sure to have enough steps left.
        if self.plan.whole_steps and (script := self.setup.architecture.script) and script.trainer:
            self.burst = max(min(round(_BURST_S / step.seconds), _LONGEST_BURST), 1)

    def _time(self) -> None:
        try:
            super()._time()
        except Ended:
            # A short script gives what it has.
            if not (self.script_ended and len(self.timed) >= _LEAST_TIMED_STEPS):
                raise
        self.burst = 1

    def _check_norm(self) -> None:
        """Compiling uses up batches, so no two trials of a script need time the same one."""

    def _shortened(self) -> int:
        return self.accum

    def _trained(self) -> tuple[Any, Any]:
        return self.stepper.model, self.stepper.optimizer

    def _evaluation_inputs(self) -> tuple[Any, Any]:
        return self.stepper.inputs

    def _rate(self, step: Step) -> float:
        return (self.counted.get(step.seconds) or super()._tokens()) / step.seconds

    def _tokens(self) -> float:
        """Steps differ in their tokens, so this is what a step of the median time has at the median rate."""
        return statistics.median(map(self._rate, self.timed)) * statistics.median(each.seconds for each in self.timed)

    def _notes(self) -> tuple[str, ...]:
        training, longest = self.setup.job.training, self.stepper.longest * self.setup.config.layout.context_parallel
        if not any(self.stepper.inputs):
            return ("The script never called its model as a whole, so every sample was counted at its full length.",)
        if 0 < longest < training.seq_len:
            return (f"No batch could be stretched, so the fit was proved on {longest} tokens, not {training.seq_len}.",)
        filled, rate = self._tokens() / super()._tokens(), statistics.median(map(self._rate, self.timed))
        if filled < _SPARSE and not training.packing and (gain := self.full_rate / rate) > _WORTH_PACKING:
            return (
                f"Your samples fill {filled:.0%} of seq_len, and full rows ran {gain:.1f} times as many tokens a "
                "second. Packing would gain about that, but it changes what a batch holds, so it is left to you.",
            )
        return ()

    def _step(self, micro_steps: int, data: int, typical: bool) -> Step | None:
        stepper, config = self.stepper, self.setup.config
        for _ in range(_ODD_STEPS):
            step = self._next_step()
            first = next(iter(stepper.sizes), 0)
            if not self.rows and (first == 1 or first % config.micro_batch == 0):
                self.rows = first
            alike = all(size == self.rows for size in stepper.sizes)
            odd = self.agree([len(stepper.losses) != self.accum * stepper.steps or not alike])[0]
            if odd or not step or step.compiled:
                # What spoils one step in a few would spoil every burst.
                self.burst = 1
            if not odd:
                return step
        raise Ended(
            "crashed",
            f"the script's step had {len(stepper.losses)} micro-batches of {max(stepper.sizes, default=0)}, not "
            f"{self.accum} of {config.micro_batch}; pass it {{micro_batch}} and {{grad_accum}} in model.command",
        )

    def _next_step(self) -> Step | None:
        stepper, meter, steps = self.stepper, self.meter, self.burst
        retries, log = meter.retries(), self._begin_step()
        stepper.begin(steps)
        started = time.perf_counter()
        stepper.go.release()
        end = None if self.script_ended else stepper.ends.get()
        if isinstance(end, BaseException):
            raise end
        if end is None:
            self.script_ended = True
            raise Ended("crashed", f"the script ended after {self.taken} optimizer steps; let it run for 10 or more")
        meter.wait()
        spent_s = time.perf_counter() - started
        # The first step also holds all that the script does to get ready.
        self.training_s += spent_s * bool(self.taken)
        self.taken += steps
        split = dict.fromkeys(Split.model_fields, 0.0)
        for (_, start), (phase, stop) in zip(stepper.marks, stepper.marks[1:], strict=False):
            split[phase] += meter.between(start, stop) / steps
        loss = torch.stack(stepper.losses).float().mean().item() if stepper.losses else math.nan
        retried = meter.retries() > retries
        step = self._settle(spent_s / steps, spent_s, Split(**split), loss, *end, retried, Counter(log))
        if step and self.agree is worst:
            tokens = total(float(sum(stepper.tokens))) / self.setup.config.layout.tensor_parallel
            self.counted[step.seconds] = tokens / steps
            self.full_rate = self._rate(step) if self.taken == _WARM_UP_STEPS else self.full_rate
        return step


def trainer_file(trial_file: Data, plan: Plan, job: Job, architecture: Architecture) -> Data:
    """Trainer fills in "auto" from the script's own arguments, and refuses any other value."""
    download = (
        ENGINES[plan.config.engine]
        .download(file_request(plan.config, job, architecture, plan.purpose == "baseline"))
        .data
    )
    file = {key: copy.deepcopy(download[key]) for key in trial_file if key in download}
    for path, value in leaves(trial_file):
        # The buffers for parameters on a drive are sized from facts that only the server holds.
        if plan.config.nvme_param and ".offload_param." in path:
            put(file, path, value)
    return file


def _take_over(runner_type: type[Runner], stepper: Stepper, setup: Setup, rank: Rank, file: str) -> None:
    """Give the script this config, as its launch would. It then trains from no checkpoint, and without end."""
    job, config, script = setup.job, setup.config, setup.architecture.script
    assert script
    os.environ.update(ENGINES[config.engine].torchrun_environment(config, job, setup.architecture))
    if script.loop == "lightning":
        for package in lightning.used_by(job):
            stepper.hook_lightning(package)
            lightning.set_arguments(package, lightning_arguments(config, job), rank.folder)
        return
    runner_type.hook_script(stepper)
    if script.loop:
        os.environ.update(loop_environment(config, job, setup.engine_file, file))
        around(accelerate.Accelerator, "__init__")(
            lambda made, *args, **given: made(*args, **given | {"log_with": None})
        )
        return
    endless = {"max_steps": 10**6, "resume_from_checkpoint": None}
    settings = trainer_settings(config, job, file, script, describe("cpu"))
    set_training_arguments(lambda _: settings | endless, rank.folder)
    around(transformers.Trainer, "train")(lambda original, trainer, *_, **__: original(trainer))


def time_script(
    runner_type: type[Runner],
    rank: Rank,
    setup: Setup,
    plan: Plan,
    meter: Meter,
    peers: Peers | None,
    guarded: Callable[..., Outcome],
) -> None:
    """This never returns, and the loop's thread leaves the rank's result.

    `guarded` turns lack of memory into an outcome.
    """
    job, config, engine = setup.job, setup.config, ENGINES[setup.config.engine]
    stepper, path = Stepper(meter), rank.folder / f"{rank.local_index}-{engine.file_name}"
    _take_over(runner_type, stepper, setup, rank, str(path))
    stretch_first(
        math.ceil(_WARM_UP_STEPS * config.grad_accum / engine.micro_batches_from_one(config)),
        job.training.seq_len,
        config.micro_batch,
        lambda: stepper.ended < _WARM_UP_STEPS,
    )

    def measure() -> Outcome:
        if setup.device.type == "cuda":
            torch.cuda.set_device(setup.device)
        return guarded(
            lambda: ScriptLoop(runner_type, stepper, setup, plan, meter, peers).run(rank.phase_file.write_text)
        )

    threading.Thread(target=partial(rank_process.deliver, rank, measure), daemon=True).start()
    stepper.go.acquire()
    try:
        run_script(job, config, setup.engine_file, path)
    except SystemExit as stop:
        stepper.ends.put(RuntimeError(f"the script exited: {stop.code}") if stop.code else None)
    except Exception as error:
        stepper.ends.put(error)
    else:
        stepper.ends.put(None)
    threading.Event().wait()
