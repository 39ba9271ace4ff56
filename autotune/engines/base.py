"""What the search and the result need to know about an engine."""

from abc import ABC, abstractmethod
from typing import Any

from autotune.engines.footprint import Footprint
from autotune.facts import Architecture, ModelFacts, Trace
from autotune.knobs import Config, KnobValue
from autotune.spec.job import Job

Choices = dict[str, tuple[KnobValue, ...]]
Knobs = dict[str, KnobValue]
Offload = tuple[bool, bool]
"""(optimizer, parameters)"""


class Engine(ABC):
    file_name: str
    stages: tuple[int, ...]
    torch_only_knobs: tuple[str, ...] = ()
    """Knobs that neither Trainer nor accelerate can express."""
    leaner_when_larger: tuple[str, ...] = ()
    """Every other knob needs least memory at its smallest value."""
    has_trainer = True
    """Whether Trainer and accelerate can run it."""
    casts_buffers = True
    """Whether the model's buffers take the compute type, as its parameters do."""

    @abstractmethod
    def offloads(self, stage: int) -> tuple[Offload, ...]:
        """The offload settings that exist at this stage, none first."""

    @abstractmethod
    def acting_knobs(self, stage: int, *, offload: bool, accumulates: bool) -> tuple[str, ...]:
        """The knobs that change a run here, beyond those that every config has."""

    @abstractmethod
    def choices(self, stage: int, job: Job, model: ModelFacts) -> Choices:
        """Values worth trying for each knob: the likely fastest first."""

    @abstractmethod
    def file(self, config: Config, job: Job, model: Architecture) -> dict[str, Any]:
        """The contents of the download."""

    @abstractmethod
    def trainer_arguments(self, config: Config, job: Job) -> dict[str, Any]:
        """The TrainingArguments that are particular to this engine."""

    @abstractmethod
    def number_types(self, config: Config, job: Job) -> dict[str, str]:
        """The types in which gradients are accumulated and reduced."""

    @abstractmethod
    def footprint(self, config: Config, job: Job, model: ModelFacts) -> Footprint:
        """The memory that the engine holds on one rank, activations aside."""

    def forced(self, job: Job, *, checkpointing: bool) -> Choices:
        """Knobs whose other values are known to crash here. `search.space` overrides this."""
        return {}

    def narrowed(self, choices: Choices, offload: Offload) -> Choices:
        """The choices that go with this offload setting. A knob that is left with none rules the setting out."""
        return choices

    def settled(self, knobs: Knobs, job: Job, model: ModelFacts) -> Knobs:
        """Without the knobs that another's value leaves idle."""
        return knobs

    def placements(self, choices: Choices) -> list[Knobs]:
        """Other ways to divide the state among device, host and drive than the first choice of each knob."""
        return []

    def host_share(self, config: Config, job: Job, model: ModelFacts) -> float:
        """The share of the trainable elements that the CPU updates."""
        return config.offload_optimizer

    def environment(self, config: Config, job: Job) -> dict[str, str]:
        """Variables for the knobs that Trainer takes in no other way."""
        return {}

    def ranks_differ(self, config: Config) -> bool:
        """Whether ranks own different tensors, rather than a slice of each, so that their memory differs."""
        return False

    def uses_autocast(self, config: Config) -> bool:
        return False

    def trace(self, config: Config, model: ModelFacts) -> Trace:
        """The micro-step, in the types in which this config runs it."""
        return model.trace(
            autocast=self.uses_autocast(config),
            checkpointing=config.activation_checkpointing,
            fp32_buffers=not self.casts_buffers,
        )

    def calls(self, config: Config) -> tuple[str, ...]:
        """Python calls that set the torch-only knobs."""
        return ()


def hybrid(job: Job) -> bool:
    """Whether a node's ranks make a group that is worth sharding over by itself."""
    return job.hardware.nodes > 1 and job.hardware.devices_per_node > 1


def binds_cores(config: Config, job: Job) -> bool:
    """Where the knob is not set, ranks that share a node's host with other optimizers are bound."""
    shared = config.offload_optimizer and job.hardware.devices_per_node > 1
    return job.hardware.device == "cuda" and (shared if config.bind_cores is None else config.bind_cores)


def sizes(*wanted: float, most: int) -> tuple[int, ...]:
    """Distinct sizes of two significant digits. All sizes above `most` act alike, so one stands for them."""

    def rounded_up(size: float) -> int:
        unit = 10 ** max(len(str(int(size))) - 2, 0)
        return int(-(-int(size) // unit) * unit)

    return tuple(dict.fromkeys(rounded_up(min(size, most)) for size in wanted))
