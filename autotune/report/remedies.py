"""Finds the fewest changes that make a user's config file fit. Each is made, and the result is estimated again."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from autotune.configs.paths import Data
from autotune.cost.memory import estimate, fits, host_limit_gib, limit_gib
from autotune.errors import BadInput
from autotune.facts import Facts
from autotune.knobs import Config
from autotune.report.suggestions import shorter_lengths
from autotune.search.layouts import excluded
from autotune.spec.batch import accumulations
from autotune.spec.job import Baseline, Job
from autotune.trainers.baseline import adopt_baseline, baseline_config
from autotune.trainers.reading import read
from autotune.trainers.savings import Edit, edited, edits_of

_MOST_LISTED = 3


class Setting(NamedTuple):
    """This change is made outside the file, and `baseline.config` tells Autotune of it."""

    text: str
    knobs: Data


@dataclass(frozen=True)
class Setup:
    """This is a file, with the knobs that are set outside it, as the baseline of a job."""

    text: str
    source: str
    job: Job
    outside: Data

    def adopted(self) -> Job:
        baseline = Baseline.model_construct(file=self.source, text=self.text, config=self.outside)
        return adopt_baseline(self.job.model_copy(update={"baseline": baseline}))


class Remedies:
    def __init__(self, setup: Setup, facts: Facts) -> None:
        self.setup, self.facts, self.job = setup, facts, setup.adopted()
        config = baseline_config(self.job, facts.model)
        assert config
        self.config = config
        self.accumulations = accumulations(self.job, config.layout.sample_ranks)
        self.memory = estimate(config, self.job, facts)

    def largest(self, setup: Setup | None = None, most: int | None = None) -> int | None:
        """Return the largest micro-batch that fits, with the other knobs as they are."""
        sized = self._sized(setup or self.setup)
        return next(
            (each.micro_batch for each in sized if each.micro_batch <= (most or math.inf) and self._fits(each)), None
        )

    def options(self) -> list[str]:
        """Return some ways to fit, any one of which is enough."""
        micro = self.largest()
        resized = [f"use {self._batch(micro)}"] if micro else []
        if micro and micro < self.config.micro_batch:
            return resized
        # A larger micro-batch can fit too, where it ends accumulation.
        changed = itertools.islice(self._changed(), _MOST_LISTED)
        return [*changed, *self._on_other_terms(), *resized] or self._last_resorts()

    def _fits(self, config: Config) -> bool:
        return fits(estimate(config, self.job, self.facts), self.job, self.facts.machine)

    def _batch(self, micro: int) -> str:
        """Name the accumulation too, where the user has fixed it."""
        stated = (read(self.setup.text, self.setup.source).settings.deepspeed or {}).get("gradient_accumulation_steps")
        fixed = "grad_accum" in self.setup.outside or isinstance(stated, int | float)
        return f"a micro-batch of {micro}" + f" with an accumulation of {self.accumulations[micro]}" * fixed

    def _sized(self, setup: Setup) -> Iterator[Config]:
        """Return its config at each micro-batch, largest first. There are none if the file would not run."""
        try:
            config = baseline_config(setup.adopted(), self.facts.model)
        except BadInput:
            return
        assert config
        for micro, steps in reversed(self.accumulations.items()):
            sized: Data = {"micro_batch": micro, "grad_accum": steps}
            # This knob acts only with accumulation, where it is off unless the user turns it on.
            if self._may_sync(setup, config):
                sized["sync_each_micro_batch"] = (
                    setup.outside.get("sync_each_micro_batch", False) if steps > 1 else None
                )
            yield config.model_copy(update=sized)

    @staticmethod
    def _may_sync(setup: Setup, config: Config) -> bool:
        return bool(config.stage and read(setup.text, setup.source).settings.fsdp)

    def _settings(self) -> Iterator[Setting]:
        config, model = self.config, self.facts.model
        if not read(self.setup.text, self.setup.source).settings.deepspeed and not config.sync_each_micro_batch:
            text = "reduce gradients after each micro-batch (accelerate's sync_each_batch)"
            yield Setting(text, {"sync_each_micro_batch": True})
        if model.checkpointed and not config.activation_checkpointing:
            yield Setting("turn on activation checkpointing", {"activation_checkpointing": True})
        if "fused_loss" in (*config.knobs, *excluded(config.layout)):
            return
        if model.switches.liger_loss:
            yield Setting("fuse the loss (--use_liger_kernel)", {"fused_loss": "liger"})
        elif model.switches.chunked_loss:
            yield Setting("fuse the loss (autotune.apply, with search.edits)", {"fused_loss": "chunked"})

    def _combinations(self) -> list[tuple[Edit | Setting, ...]]:
        """Return every set of changes, the smallest first."""
        groups: list[list[Edit | Setting]] = [[each] for each in self._settings()]
        groups += [list(group) for group in edits_of(read(self.setup.text, self.setup.source))]
        return [
            changes
            for count in range(1, len(groups) + 1)
            for chosen in itertools.combinations(groups, count)
            for changes in itertools.product(*chosen)
        ]

    def _with(self, changes: tuple[Edit | Setting, ...]) -> Setup:
        setup, edits = self.setup, [each for each in changes if isinstance(each, Edit)]
        knobs = {knob: value for each in changes if isinstance(each, Setting) for knob, value in each.knobs.items()}
        text = edited(read(setup.text, setup.source), edits) if edits else setup.text
        return replace(setup, text=text, outside=setup.outside | knobs)

    def _changed(self) -> Iterator[str]:
        """Return the sets of changes that fit and hold nothing needless."""
        enough: list[set[str]] = []
        for changes in self._combinations():
            purposes = {each.purpose if isinstance(each, Edit) else each.text for each in changes}
            if any(each <= purposes for each in enough):
                continue
            if micro := self.largest(self._with(changes), self.config.micro_batch):
                enough.append(purposes)
                batch = [f"use {self._batch(micro)}"] * (micro != self.config.micro_batch)
                yield " and ".join([*(each.text for each in changes), *batch])

    def _on_other_terms(self) -> Iterator[str]:
        """Return the changes to the job that make this config fit as it is."""
        job, machine, memory = self.job, self.facts.machine, self.memory
        if memory.peak_memory_gib <= limit_gib(job, machine):
            yield f"add RAM, to {math.ceil(memory.host_memory_gib)} GiB a node"
        for lengths, share in shorter_lengths(job):
            if fits(estimate(self.config, job, self.facts, share), job, machine):
                yield "shorten " + " and ".join(f"training.{name} to {length}" for name, length in lengths.items())
                break

    def _last_resorts(self) -> list[str]:
        """Name the hardware on which it would fit, when no change to the file or the length is enough."""
        job, memory = self.job, self.memory
        needed = f"devices with {math.ceil(memory.peak_memory_gib / (1 - job.search.headroom))} GiB"
        if memory.host_memory_gib > host_limit_gib(job, self.facts.machine):
            needed += f" and {math.ceil(memory.host_memory_gib)} GiB of RAM a node"
        return [f"no edit to this file is enough, so use {needed}, or see what `autotune estimate` suggests"]
