"""Defines what Autotune asks of a framework."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, NamedTuple

from autotune.configs.paths import Data
from autotune.facts import Machine
from autotune.knobs import Config
from autotune.spec.job import Job
from autotune.trainers.frameworks.reading import Reading


class Tuned(NamedTuple):
    """A training file is revised to run this."""

    config: Config
    job: Job
    machine: Machine
    engine_file: Data
    """This is the download that Trainer would get."""
    arguments: Data
    """These are the TrainingArguments that the config decides."""


class Framework(ABC):
    title: ClassVar[str]
    package: ClassVar[str]
    lacks: ClassVar[tuple[str, ...]] = ()
    """Its file has no key for these knobs."""
    launcher_keys: ClassVar[tuple[str, ...]] = ()
    """A download never has these keys, since its command starts the ranks and the file itself holds the engine."""

    @abstractmethod
    def recognises(self, data: Data) -> bool: ...

    @abstractmethod
    def read(self, file: Reading) -> None:
        """Fill in what the file asks for, with the framework's defaults."""

    @abstractmethod
    def revise(self, file: Data, tuned: Tuned) -> None:
        """Change the keys that differ from this config."""

    @abstractmethod
    def command(self, name: str, tuned: Tuned) -> tuple[dict[str, str], list[str]]:
        """Return the variables and the words that train with the file of this name."""


def assign(file: Data, key: str, value: Any, default: Any = None) -> None:
    """Set a key, unless the file means that value already. A value of None removes it."""
    if (default if file.get(key) is None else file[key]) != value:
        if value is None:
            del file[key]
        else:
            file[key] = value
