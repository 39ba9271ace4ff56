"""The file that a trial trains from, and the files that the user downloads."""

from dataclasses import dataclass

from autotune.configs.paths import Data
from autotune.configs.text import Document
from autotune.configs.writing import json_text, yaml_text
from autotune.engines.deepspeed import revision as deepspeed_revision
from autotune.engines.deepspeed.file import tunes
from autotune.engines.fsdp.revision import fsdp_file, fsdp_trial_file, revised_trainer_file
from autotune.engines.registry import ENGINES
from autotune.facts import Architecture
from autotune.knobs import COMMON_KNOBS, HOST_KNOBS, Config
from autotune.spec.job import Job
from autotune.trainers.accelerate_revision import accelerate_file
from autotune.trainers.reading import UserFile, baseline_file
from autotune.values import EngineName

# Knobs that no config file holds.
_OUTSIDE = (*COMMON_KNOBS, *HOST_KNOBS, "sync_each_micro_batch", *ENGINES["fsdp"].torch_only_knobs)


@dataclass(frozen=True)
class Export:
    name: str
    data: Data
    original: Document | None
    """The user's file that it was made from."""

    @property
    def text(self) -> str:
        return (yaml_text if self.name.endswith(".yaml") else json_text)(self.data, self.original)


def file_names(engine: EngineName) -> tuple[str, ...]:
    return ENGINES[engine].file_name, *[f"accelerate_{engine}.yaml"] * ENGINES[engine].has_trainer


def trial_file(config: Config, job: Job, model: Architecture, *, baseline: bool = False) -> Data:
    """With no "auto" left in it. `baseline` keeps what only the user's own config has: its wrapping, its drive."""
    theirs = baseline_file(job)
    if config.engine == "fsdp":
        return fsdp_trial_file(fsdp_file(config, job, model, theirs, baseline=baseline), model)
    if config.engine == "colossalai" or not (theirs and (own := theirs.settings.deepspeed)):
        return ENGINES[config.engine].file(config, job, model)
    file = deepspeed_revision.revised(own, config, job, model, baseline=baseline)
    return deepspeed_revision.for_trial(file, config, job, model)


def downloads(config: Config, job: Job, model: Architecture, *, baseline: bool = False) -> dict[str, str]:
    """Each file's text by its name, the engine's own file first."""
    return {each.name: each.text for each in exports(config, job, model, baseline=baseline)}


def exports(config: Config, job: Job, model: Architecture, *, baseline: bool) -> tuple[Export, ...]:
    """The engine's file, and the accelerate file if it has one."""
    if not (engine := ENGINES[config.engine]).has_trainer:
        return (Export(engine.file_name, engine.file(config, job, model), None),)
    theirs = baseline_file(job)
    documents = theirs.documents if theirs else {}
    as_it_is = baseline and _holds_every_knob(job, theirs)
    if config.engine == "fsdp":
        original = documents.get("trainer_fsdp")
        plain = data = fsdp_file(config, job, model, theirs, baseline=baseline)
        if original and original.data:
            data = original.data if as_it_is else revised_trainer_file(original.data, plain)
    elif theirs and (own := theirs.settings.deepspeed):
        original = documents.get("deepspeed")
        if original and as_it_is and not tunes(own):
            plain = data = own
        else:
            plain = data = deepspeed_revision.revised(own, config, job, model, baseline=baseline)
    else:
        original = None
        plain = data = engine.file(config, job, model)
    launcher = documents.get("accelerate")
    launching = accelerate_file(launcher.data if launcher else None, config, job, plain, as_it_is=as_it_is)
    engine_name, accelerate_name = file_names(config.engine)
    return Export(engine_name, data, original), Export(accelerate_name, launching, launcher)


def _holds_every_knob(job: Job, theirs: UserFile | None) -> bool:
    """Whether baseline.config adds nothing that belongs in the file."""
    if not (theirs and job.baseline):
        return False
    outside = (
        *_OUTSIDE,
        *theirs.settings.knobs,
        *(("reduce_bucket_size",) if theirs.settings.engine == "fsdp" else ()),
    )
    return all(knob in outside for knob in job.baseline.config)
