"""Turns a training file into the settings of a baseline, and into the fields of a job."""

import dataclasses

from autotune.configs.findings import finding
from autotune.configs.paths import Data, get
from autotune.configs.settings import Settings
from autotune.engines.deepspeed.settings import deepspeed_settings
from autotune.engines.fsdp.settings import trainer_fsdp_settings
from autotune.trainers.frameworks.arguments import MICRO_BATCH, read_arguments
from autotune.trainers.frameworks.reading import Reading
from autotune.trainers.frameworks.registry import framework_of


def read_training(data: Data, linked: Data | None = None) -> Reading:
    file = Reading(data, linked)
    if framework := framework_of(data):
        framework.read(file)
        file.set("search.launcher", framework.package)
        file.name_the_rest()
        if file.half_weights and not (file.fsdp or file.deepspeed) and get(file.job, "training.precision") != "fp16":
            file.set("training.master_weights", "none")
        return file
    # The command line may give whatever a file of Trainer's arguments leaves out.
    read_arguments(file)
    given = {"micro_batch": MICRO_BATCH, "grad_accum": "gradient_accumulation_steps"}
    file.knobs = {knob: value for knob, value in file.knobs.items() if value and given.get(knob, "") in (*data, "")}
    return file


def training_settings(data: Data, linked: Settings | None) -> Settings:
    """`linked` is the DeepSpeed file that it names, if that is at hand."""
    file = read_training(data, linked.deepspeed if linked else None)
    if isinstance(file.deepspeed, dict):
        engine = deepspeed_settings(file.deepspeed)
    elif file.deepspeed:
        missing = finding("warning", "deepspeed", f"is {file.deepspeed}, which was not found, and so not reviewed")
        engine = linked or Settings("deepspeed", None, findings=(missing,))
    else:
        engine = trainer_fsdp_settings(file.fsdp) if file.fsdp else Settings("fsdp", 0)
    both = [finding("error", "deepspeed", "is set beside FSDP; keep one")] * bool(file.deepspeed and file.fsdp)
    refusals = [finding("advice", key, f"asks for {what}, which Autotune cannot tune") for key, what in file.refused]
    return dataclasses.replace(
        engine,
        knobs=engine.knobs | file.knobs,
        launcher=get(file.job, "search.launcher"),
        unsupported=(*(f"{key} asks for {what}" for key, what in file.refused), *engine.unsupported),
        findings=(*file.findings, *both, *refusals, *engine.findings),
        caveats=tuple(each.message for each in file.findings if each.level == "warning"),
        only=file.only,
    )
