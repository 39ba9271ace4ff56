"""Gives a framework's training file back with only the tuned keys changed, with its diff and its launch."""

import copy
import difflib
import re
from pathlib import PurePosixPath

from autotune.configs.writing import Export
from autotune.engines.registry import ENGINES
from autotune.facts import Architecture, Machine
from autotune.knobs import Config
from autotune.result import Launch
from autotune.spec.job import Job
from autotune.trainers.exports import file_names, file_request
from autotune.trainers.frameworks.base import Tuned
from autotune.trainers.frameworks.registry import FRAMEWORKS, framework_of
from autotune.trainers.launch import decided_arguments
from autotune.trainers.launchers import command
from autotune.trainers.reading import baseline_file

_TAKEN = {name for engine in ENGINES for name in file_names(engine)}


def training_file_name(job: Job, suffix: str = "") -> str | None:
    """Return the name of the user's own file, as far as that is safe as a path, if the launcher has one."""
    if job.search.launcher not in FRAMEWORKS or job.model.own_code:
        return None
    theirs = baseline_file(job)
    given = PurePosixPath((job.baseline and theirs and theirs.settings.launcher and job.baseline.file) or "")
    stem = re.sub(r"[^\w.-]", "_", given.stem).lstrip(".-")[:100] or job.search.launcher
    name = stem + suffix + (".yml" if given.suffix == ".yml" else ".yaml")
    return f"tuned_{name}" if name in _TAKEN else name


def with_training_file(
    launch: Launch, config: Config, job: Job, machine: Machine, model: Architecture, name: str, *, baseline: bool
) -> tuple[Launch, dict[str, str]]:
    """Return the launch as the framework's own, and the files that this adds."""
    request = file_request(config, job, model, baseline)
    original = request.theirs.documents.get("training") if request.theirs and request.theirs.settings.launcher else None
    before = (original and original.data) or {}
    framework = FRAMEWORKS[job.search.launcher]
    if (own_format := framework_of(before)) and own_format.package == framework.package:
        framework = own_format
    tuned = Tuned(
        config, job, machine, ENGINES[config.engine].download(request).data, decided_arguments(config, job, machine)
    )
    data = {key: copy.deepcopy(value) for key, value in before.items() if key not in framework.launcher_keys}
    if not (original and request.as_it_is and data == before):
        framework.revise(data, tuned)
    files = {name: Export(name, data, original, before).text}
    if original:
        old, new = (text.splitlines(keepends=True) for text in (original.text, files[name]))
        files[f"{name}.diff"] = "".join(difflib.unified_diff(old, new, f"yours/{name}", f"tuned/{name}"))
    own, words = framework.command(name, tuned)
    version = machine.packages.get(framework.package)
    update = {
        "file": name,
        "files": (*files, launch.file),
        "env": launch.env | own,
        "command": command(launch.env | own, words, []),
        "calls": (),
        "accelerate_command": None,
        "python": "",
        "requires": launch.requires | ({framework.package: version} if version else {}),
    }
    return launch.model_copy(update=update), files
