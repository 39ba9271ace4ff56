"""The valid, distinct configs of a job."""

import itertools
from collections.abc import Iterator, Mapping
from functools import cache

from autotune.engines.base import Choices, Knobs, Offload
from autotune.engines.registry import ENGINES
from autotune.errors import BadInput
from autotune.facts import Machine, ModelFacts
from autotune.knobs import HOST_KNOBS, MAX_THREADS, Config, KnobValue, distance
from autotune.spec.job import Job
from autotune.values import EngineName

Family = tuple[EngineName, int]
"""An engine and a stage."""

_MAX_MICRO_BATCH = 2**14
SHAPE = ("micro_batch", "activation_checkpointing", "offload_optimizer", "offload_param")
# They cost the device nothing.
_NOT_LEANER = (*HOST_KNOBS, "pin_memory")


@cache
def _accumulations(low: int, high: int, ranks: int, listed: tuple[int, ...]) -> dict[int, int]:
    most = high // ranks
    # The deepest accumulation that the range allows spreads the optimizer's cost furthest.
    valid = {
        micro: most // micro
        for micro in sorted(listed) or range(1, min(most, _MAX_MICRO_BATCH) + 1)
        if micro * (most // micro) * ranks >= low
    }
    if listed or low == high:
        return valid
    # A range admits nearly every size. Sizes of three significant bits are at most a quarter apart.
    round_sizes = {micro for micro in valid if micro % (1 << max(micro.bit_length() - 3, 0)) == 0}
    return {micro: steps for micro, steps in valid.items() if micro in round_sizes or micro == max(valid)}


def accumulations(job: Job) -> dict[int, int]:
    """Each micro-batch that can hold the global batch, smallest first, with its accumulation."""
    return _accumulations(*job.training.batch_bounds, job.hardware.ranks, job.search.space.values("micro_batch"))


def offloads(job: Job, family: Family) -> list[Offload]:
    listed = job.search.space
    optimizer, parameters = listed.values("offload_optimizer"), listed.values("offload_param")
    # On CPU ranks there is nowhere to offload to, so it runs only when asked for.
    wanted = job.hardware.device == "cuda" or True in optimizer + parameters
    possible = wanted and job.training.optimizer in ("adam", "adamw")
    engine, named = ENGINES[family[0]], {knob: values for knob, values in listed if values}
    return [
        offload
        for offload in engine.offloads(family[1])
        if (possible or not any(offload))
        and all(engine.narrowed(named, offload).values())
        and offload[0] in (optimizer or offload)
        and offload[1] in (parameters or offload)
    ]


def families(job: Job) -> list[Family]:
    listed = job.search.space
    # Adafactor's statistics are per matrix; on flat or split shards it would train differently.
    stages = {0} if job.training.optimizer == "adafactor" else {0, 1, 2, 3}
    return [
        (name, stage)
        for name in dict.fromkeys(job.search.engines)
        if name in (listed.engine or (name,))
        for stage in ENGINES[name].stages
        if stage in stages.intersection(listed.stage or stages) and offloads(job, (name, stage))
    ]


def check_space(job: Job) -> None:
    listed, training = job.search.space, job.training
    if not accumulations(job):
        low, high = training.batch_bounds
        valid = ", ".join(map(str, list(_accumulations(low, high, job.hardware.ranks, ()))[-12:]))
        raise BadInput(
            "search.space.micro_batch",
            f"search.space.micro_batch is {list(listed.values('micro_batch'))}, and none of these makes a global "
            f"batch of {low if low == high else f'{low} to {high}'} on {job.hardware.ranks} ranks; use {valid}",
        )
    if not families(job):
        named = {knob: list(values) for knob, values in dict(listed).items() if values}
        raise BadInput(
            "search.space",
            f"search.space {named} leaves no config for {' or '.join(job.search.engines)} with {training.optimizer}; "
            "widen it. fsdp has stages 0, 2 and 3, and one switch for both offloads; optimizer offload needs adam or "
            "adamw and a stage above 0; deepspeed's parameter offload needs that and stage 3; adafactor needs stage 0; "
            "colossalai is stage 3, and its offload_param_frac and auto placement need the other fractions at 1",
        )
    ranks = job.hardware.ranks
    for knob, least in {"hpz_partition_size": 1, "shard_group_size": min(ranks, 2)}.items():
        if wrong := [size for size in listed.values(knob) if ranks % size or size < least]:
            valid = ", ".join(str(size) for size in range(least, ranks + 1) if ranks % size == 0)
            field = f"search.space.{knob}"
            raise BadInput(field, f"{field} holds {wrong[0]}, which does not split {ranks} ranks; use {valid}")
    for knob in (knob for engine in ENGINES.values() for knob in engine.torch_only_knobs):
        if listed.values(knob) and job.search.launcher != "torch":
            raise BadInput(
                f"search.space.{knob}",
                f"search.space.{knob} cannot be set through {job.search.launcher}; use search.launcher: torch",
            )


class Space:
    def __init__(self, job: Job, model: ModelFacts, machine: Machine | None = None) -> None:
        self.job, self.model, self.machine = job, model, machine
        self.families = families(job)
        self.accumulations = accumulations(job)
        self.offloads = {family: offloads(job, family) for family in self.families}
        self.choices = {family: self._choices(family, model) for family in self.families}
        allowed = job.search.space.values("activation_checkpointing") or (False, True)
        self.checkpointing = sorted(bool(on) for on in allowed if model.checkpointed or not on)
        if not self.checkpointing:
            field = "search.space.activation_checkpointing"
            raise BadInput(field, f"{field} is true, but this model cannot checkpoint; remove it")

    def _choices(self, family: Family, model: ModelFacts) -> Choices:
        engine, search = ENGINES[family[0]], self.job.search
        choices = {}
        for knob, usual in (engine.choices(family[1], self.job, model) | _host_choices(self.job, self.machine)).items():
            listed = search.space.values(knob)
            if listed and usual:
                # Nearest to the engine's favourite first.
                listed = tuple(sorted(listed, key=lambda value: distance(value, usual[0])))
            if (listed or usual) and (search.launcher == "torch" or knob not in engine.torch_only_knobs):
                choices[knob] = listed or usual
        return choices

    def acting(self, family: Family, shape: Mapping[str, KnobValue]) -> Choices:
        engine, listed = ENGINES[family[0]], self.job.search.space
        accumulates = self.accumulations[shape["micro_batch"]] > 1
        knobs = engine.acting_knobs(family[1], offload=bool(shape["offload_optimizer"]), accumulates=accumulates)
        forced = engine.forced(self.job, checkpointing=bool(shape["activation_checkpointing"]))
        choices = self.choices[family] | {knob: values for knob, values in forced.items() if not listed.values(knob)}
        offload = bool(shape["offload_optimizer"]), bool(shape["offload_param"])
        return engine.narrowed({knob: choices[knob] for knob in knobs if knob in choices}, offload)

    def tunable(self, config: Config) -> Choices:
        knobs = config.knobs
        return {knob: values for knob, values in self.acting(config.family, knobs).items() if knob in knobs}

    def make(self, family: Family, values: Mapping[str, KnobValue], *, lean: bool = False) -> Config:
        """A config from these values. Knobs that do not act are dropped; those with no valid value get a default."""
        engine, acting = ENGINES[family[0]], self.acting(family, values)

        def default(knob: str) -> KnobValue:
            if not lean or knob in _NOT_LEANER:
                return acting[knob][0]
            return (max if knob in engine.leaner_when_larger else min)(acting[knob])

        knobs: Knobs = {
            "stage": family[1],
            "grad_accum": self.accumulations[values["micro_batch"]],
            **{knob: values[knob] for knob in SHAPE},
            **{knob: values[knob] if values.get(knob) in acting[knob] else default(knob) for knob in acting},
        }
        return Config.model_validate({"engine": family[0], **engine.settled(knobs, self.job, self.model)})

    def shapes(self, family: Family) -> Iterator[dict[str, KnobValue]]:
        """Every setting of the knobs that all configs have."""
        for micro, on, offload in itertools.product(self.accumulations, self.checkpointing, self.offloads[family]):
            yield dict(zip(SHAPE, (micro, on, *offload), strict=True))

    def starts(self, family: Family) -> list[Config]:
        """Every shape, with the other knobs set for speed and set for memory."""
        made = (self.make(family, shape, lean=lean) for shape in self.shapes(family) for lean in (False, True))
        return list(dict.fromkeys(made))

    def placements(self, family: Family, shape: Mapping[str, KnobValue], *, unpinned: bool) -> list[Config]:
        """One shape with its state divided in every way. `unpinned` adds those that spare host memory."""
        changes = [*ENGINES[family[0]].placements(self.acting(family, shape)), {}]
        changes += [change | {"pin_memory": False} for change in changes] * unpinned
        made = (self.make(family, {**shape, **change}, lean=lean) for change in changes for lean in (False, True))
        return list(dict.fromkeys(made))

    def neighbours(self, config: Config) -> list[Config]:
        """The same knobs at every other shape, and the same shape with one knob changed."""
        changes = [*self.shapes(config.family)]
        changes += [{knob: value} for knob, values in self.tunable(config).items() for value in values]
        changes += ENGINES[config.engine].placements(self.acting(config.family, knobs := config.knobs))
        return [self.make(config.family, knobs | change) for change in changes]

    def everything(self) -> Iterator[Config]:
        seen = set()
        for family in self.families:
            for shape in self.shapes(family):
                acting = self.acting(family, shape)
                for values in itertools.product(*acting.values()):
                    if (config := self.make(family, shape | dict(zip(acting, values, strict=True)))) not in seen:
                        seen.add(config)
                        yield config


def _host_choices(job: Job, machine: Machine | None) -> Choices:
    # A worker that does not report its NUMA nodes is too old to set either knob.
    if not (machine and machine.numa_nodes and machine.device == "cuda"):
        return dict.fromkeys(HOST_KNOBS, ())
    threads = machine.threads(job.hardware.devices_per_node)
    # Memory bandwidth bounds the update, so the second thread of each core may only get in the way.
    counts = tuple(dict.fromkeys((min(threads, MAX_THREADS), min(max(threads // 2, 1), MAX_THREADS))))
    near_and_far = machine.numa_nodes > 1 and job.hardware.devices_per_node > 1
    return {"cpu_threads": counts, "bind_cores": (True, False) if near_and_far else ()}
