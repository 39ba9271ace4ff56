"""Tells which library a file is for, and reads it."""

import dataclasses
from functools import lru_cache
from typing import NamedTuple

from autotune.configs.findings import Review, finding
from autotune.configs.paths import Data, get
from autotune.configs.settings import Kind, Settings, UserFile
from autotune.configs.text import LINK, Document, mark_findings, parse
from autotune.engines.deepspeed import keys as deepspeed_keys
from autotune.engines.deepspeed.accelerate import LINKED_FILE
from autotune.engines.deepspeed.accelerate import linked_path as accelerate_link
from autotune.engines.deepspeed.settings import deepspeed_settings
from autotune.engines.fsdp.settings import TRAINER_FILE, trainer_fsdp_settings
from autotune.errors import BadInput
from autotune.spec.job import Job
from autotune.trainers import accelerate_settings as accelerate
from autotune.trainers.frameworks.arguments import is_arguments
from autotune.trainers.frameworks.llamafactory_v1 import DEEPSPEED_FILE as V1_DEEPSPEED_FILE
from autotune.trainers.frameworks.registry import framework_of
from autotune.trainers.frameworks.settings import training_settings


def review(text: str, source: str = "the file") -> Review:
    """Review the file that `source` names. A text that is no config file at all raises BadInput."""
    theirs, (own, _, named) = read(text, source), text.partition(LINK)
    # A byte order mark is no fault in a baseline, whose download is written without it.
    marks = []
    for kind, document in theirs.documents.items():
        linked = kind == "deepspeed" and len(theirs.documents) > 1
        alone = kind == "deepspeed" and not linked
        marks += mark_findings(named if linked else own, document, has_other_loader=alone, key=LINKED_FILE * linked)
    return theirs.review.with_findings(*marks)


def linked_path(data: Data) -> str | None:
    """Return the path of the DeepSpeed file that an accelerate file or a training file names."""
    named = data.get("deepspeed") or get(data, V1_DEEPSPEED_FILE)
    return named if isinstance(named, str) else accelerate_link(data)


class TrainingFile(NamedTuple):
    name: str
    text: str
    """The file, followed by the DeepSpeed file that it names."""
    document: Document
    data: Data


def training_file_of(job: Job) -> TrainingFile | None:
    """Return the framework's file that the job tunes. Once its framework has run, it is no longer the baseline."""
    source = job.from_run if job.from_run and job.from_run.text else job.baseline
    if not (source and source.text):
        return None
    theirs = read(source.text, source.file or "baseline.text")
    if not (theirs.settings.launcher and (document := theirs.documents["training"]).data):
        return None
    return TrainingFile(source.file or f"{theirs.settings.launcher}.yaml", source.text, document, document.data)


def may_run_code(job: Job) -> bool:
    return bool(job.model.own_code or (training_file_of(job) and not job.search.synthetic))


def baseline_file(job: Job) -> UserFile | None:
    baseline = job.baseline
    return read(baseline.text, baseline.file or "baseline.text") if baseline and baseline.text is not None else None


@lru_cache(256)
def read(text: str, source: str) -> UserFile:
    own, link, named = text.partition(LINK)
    document = parse(own, source)
    if (data := document.data) is None:
        return UserFile(Settings("deepspeed", None, findings=document.findings), {})
    kind = _kind(data, source)
    documents, findings = {kind: document}, document.findings
    if kind in ("accelerate", "training"):
        linked = None
        if link and linked_path(data):
            inner = documents["deepspeed"] = parse(named, "the deepspeed_config_file")
            linked = Settings("deepspeed", None) if inner.data is None else deepspeed_settings(inner.data)
            findings += inner.findings
        settings = (training_settings if kind == "training" else accelerate.accelerate_settings)(data, linked)
    else:
        settings = deepspeed_settings(data) if kind == "deepspeed" else trainer_fsdp_settings(data)
    # Only DeepSpeed reads Hjson, and only accelerate reads YAML.
    if document.syntax == {"deepspeed": "yaml"}.get(kind, "hjson") or (kind, document.syntax) == (
        "trainer_fsdp",
        "yaml",
    ):
        findings += (finding("error", "", "is not in a syntax that its loader reads; write it as strict JSON"),)
    return UserFile(dataclasses.replace(settings, findings=(*findings, *settings.findings)), documents)


def _kind(data: Data, source: str) -> Kind:
    """Return the library that knows most of its keys."""
    if "distributed_type" in data:
        return "accelerate"
    if framework_of(data) or is_arguments(data):
        return "training"
    if not data:
        return "trainer_fsdp"
    blocks = {"deepspeed": deepspeed_keys.FILE, "accelerate": accelerate.FILE, "trainer_fsdp": TRAINER_FILE}
    known: dict[Kind, int] = {}
    for kind in ("deepspeed", "accelerate", "trainer_fsdp"):
        known[kind] = sum(key in blocks[kind].keys or key in blocks[kind].retired for key in data)
    # DeepSpeed's is a mapping, and Trainer's a switch.
    known["deepspeed"] -= isinstance(data.get("activation_checkpointing"), bool)
    best = max(known, key=known.__getitem__)
    if not (2 * known[best] >= len(data) or any(key.lower().startswith("zero") for key in data)):
        keys = ", ".join(list(data)[:3])[:100]
        kinds = "no DeepSpeed, accelerate or FSDP config, and no file of Trainer, TRL, Axolotl or LLaMA-Factory"
        raise BadInput("file", f"{source} has keys such as {keys}, so it is of no known kind: {kinds}")
    return best
