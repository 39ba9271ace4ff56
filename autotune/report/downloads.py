"""Puts together all that a user needs in order to train with one trial's config."""

from autotune.search.candidates import Candidates
from autotune.trainers.launchers import SBATCH_FILE, sbatch
from autotune.trainers.plain_python import apply_call
from autotune.trainers.rendering import Download, render
from autotune.trial import Trial


def download_of(
    trial: Trial, candidates: Candidates, *, plain: bool = False, runner_up: bool = False, flags_only: bool = False
) -> Download:
    """`runner_up` is another engine's best, whose files lie beside the winner's."""
    config, job, facts = trial.config, candidates.job, candidates.facts
    if flags_only:
        job = job.changed("search", edits=False)
    suffix = f"_{config.engine}" if runner_up else ""
    launch, files = render(config, job, facts.machine, facts.model, baseline=trial.purpose == "baseline", suffix=suffix)
    if plain and job.needs_apply(config):
        usual, own = apply_call(config), apply_call(config, plain=True)
        calls = tuple(own if each == usual else each for each in launch.calls)
        launch = launch.model_copy(update={"calls": calls, "python": launch.python.replace(usual, own)})
    if job.hardware.nodes > 1 and not (runner_up or launch.needs_own_loop):
        files[SBATCH_FILE] = sbatch(launch.command, job)
        launch = launch.model_copy(update={"files": (*launch.files, SBATCH_FILE)})
    return Download(launch, files)
