"""Puts together all that a user needs in order to train with one trial's config."""

from typing import NamedTuple

from autotune.result import Launch
from autotune.search.candidates import Candidates
from autotune.trainers.exports import downloads
from autotune.trainers.launch import launch_for
from autotune.trainers.launchers import SBATCH_FILE, sbatch
from autotune.trainers.plain_python import apply_call
from autotune.trainers.script import script_launch
from autotune.trainers.training_file import training_file_name, with_training_file
from autotune.trial import Trial


class Download(NamedTuple):
    launch: Launch
    files: dict[str, str]


def download_of(trial: Trial, candidates: Candidates, *, plain: bool = False, runner_up: bool = False) -> Download:
    """`runner_up` is another engine's best, whose files lie beside the winner's."""
    config, job, (model, machine) = trial.config, candidates.job, (candidates.facts.model, candidates.facts.machine)
    baseline = trial.purpose == "baseline"
    launch, files = (
        launch_for(config, job, machine, model, baseline=baseline),
        downloads(config, job, model, baseline=baseline),
    )
    launch = launch.model_copy(update={"launcher": job.search.launcher})
    if plain and job.needs_apply(config):
        usual, own = apply_call(config), apply_call(config, plain=True)
        calls = tuple(own if each == usual else each for each in launch.calls)
        launch = launch.model_copy(update={"calls": calls, "python": launch.python.replace(usual, own)})
    if model.script:
        launch = script_launch(launch, config, job, machine, model.script)
    elif name := training_file_name(job, f"_{config.engine}" * runner_up):
        launch, more = with_training_file(launch, config, job, machine, model, name, baseline=baseline)
        files |= more
    if job.hardware.nodes > 1 and not (runner_up or launch.needs_own_loop):
        files[SBATCH_FILE] = sbatch(launch.command, job)
        launch = launch.model_copy(update={"files": (*launch.files, SBATCH_FILE)})
    return Download(launch, {name: files[name] for name in launch.files})
