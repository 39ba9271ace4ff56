"""Works out what can be said of each config before any trial, worked out once."""

from dataclasses import dataclass
from functools import cached_property

from autotune.cost.memory import Estimate, estimate, host_limit_gib, limit_gib
from autotune.cost.network import links_for
from autotune.cost.speed import forecast
from autotune.engines.registry import ENGINES
from autotune.facts import Facts
from autotune.knobs import NO_KERNELS, Config
from autotune.search.space import SHAPE, Space
from autotune.search.surrogate import Features, features
from autotune.spec import Job
from autotune.trainers.baseline import baseline_config

# An estimate this near a limit may be on either side of it.
_NEAR = 0.85


@dataclass(frozen=True, eq=False)
class Candidate:
    config: Config
    memory: Estimate
    tokens_per_s: float
    """This comes from the rough model."""
    features: Features
    ceiling: float
    """It would reach this many tokens a second if only the device's own work took time."""
    ceiling_features: Features


class Candidates:
    def __init__(self, job: Job, facts: Facts) -> None:
        self.job, self.facts = job, facts
        self.space = Space(job, facts.model, facts.machine)
        self.limit_gib = limit_gib(job, facts.machine)
        self.host_limit_gib = host_limit_gib(job, facts.machine)
        self.links = links_for(job, facts)
        self.baseline = baseline_config(job, facts.model)
        self._known: dict[Config, Candidate] = {}

    def __getitem__(self, config: Config) -> Candidate:
        if not (candidate := self._known.get(config)):
            speed = forecast(config, self.job, self.facts)
            tokens = self.job.sample_tokens(self.facts.model.kind == "encoder_decoder")
            candidate = self._known[config] = Candidate(
                config,
                estimate(config, self.job, self.facts),
                speed.samples_per_s * tokens,
                features(config, speed.shares),
                speed.ceiling * tokens,
                features(config, {"device": 1, "host": 0}),
            )
        return candidate

    @cached_property
    def starts(self) -> list[Candidate]:
        space = self.space
        usual = [config for family in space.families for config in space.starts(family)]
        # Of a shape's two starts, the lean one comes second.
        leanest = {(config.family, config.plain, *map(config.knobs.get, SHAPE)): config for config in usual}
        tight = [each for each in leanest.values() if self[each].memory.peak_memory_gib > _NEAR * self.limit_gib]
        divided = [each for config in leanest.values() if config.offload_optimizer for each in self._divided(config)]
        return [self[config] for config in dict.fromkeys((*usual, *divided, *map(space.at_any_price, tight)))]

    def without_offload(self, config: Config) -> Candidate | None:
        """Return the same config with all its state on the device, if the job allows that."""
        if (False, False) not in self.space.offloads.get(config.family, ()):
            return None
        return self[
            self.space.make(config.family, config.settings | {"offload_optimizer": False, "offload_param": False})
        ]

    def _divided(self, leanest: Config) -> list[Config]:
        """Return partial offload and its like, for a shape that could fit with all of it and needs some."""
        memory = self[leanest].memory
        if _NEAR * memory.peak_memory_gib > self.limit_gib:
            return []
        asked = any(map(self.job.search.space.values, ENGINES[leanest.engine].filling_knobs))
        if (
            not asked
            and (whole := self.without_offload(leanest))
            and whole.memory.peak_memory_gib < _NEAR * self.limit_gib
        ):
            return []
        shape = {knob: leanest.settings[knob] for knob in (*SHAPE, *NO_KERNELS)}
        return self.space.placements(
            leanest.family, shape, unpinned=memory.host_memory_gib > _NEAR * self.host_limit_gib
        )
