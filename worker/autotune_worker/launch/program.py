"""What a launcher would start on each rank, and the probe's order to run it."""

from dataclasses import dataclass, field
from pathlib import Path

from autotune.dry_run import DryRun
from autotune.protocol import Assignment
from autotune.spec import Job


@dataclass(frozen=True)
class Program:
    words: tuple[str, ...]
    """A script, or `-m` and a module, with its arguments."""
    env: dict[str, str] = field(default_factory=dict)
    """Variables that were typed, or that a launcher set."""
    ranks: int = 1
    """Ranks on each node."""
    grouped: bool = False
    """Whether the launcher describes a process group, as it may for one rank too."""
    accelerate_file: str | None = None
    """The config file that `accelerate launch` read."""
    by_accelerate: bool = False
    local_rank_flag: str | None = None
    """The flag in which the launcher gives each rank its number, if it does."""


@dataclass(frozen=True)
class CommandProbe:
    job: Job
    program: Program
    skips_weights: bool
    tasks: list[str]
    """TRL's trainers that accept the job's file, if there are several. The program runs the first."""


@dataclass(frozen=True)
class NeedsWeights:
    """The program failed after it was given a model without weights, which may be why."""

    problem: str


@dataclass(frozen=True)
class DryRunOrder:
    assignment: Assignment
    program: Program
    folder: Path
    """Outlasts the ranks, so that a resume finds its checkpoint."""
    resume: bool = False

    @property
    def draft(self) -> Path:
        return self.folder / "steps.json"


@dataclass(frozen=True)
class DryRunReport:
    run: DryRun
    resumable: bool = False
