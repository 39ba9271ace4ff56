"""The files of a result."""

from pathlib import Path

from autotune.client import Client
from autotune.engines.registry import ENGINES
from autotune.files import write_atomically
from autotune.result import Result
from autotune.trainers.exports import file_names

FILE_NAMES = ("result.json", "report.html", *(name for engine in ENGINES for name in file_names(engine)))


def write_outputs(client: Client, job_id: str, folder: Path) -> Result:
    result = client.result(job_id)
    files = {}
    for engine, launch in result.launch_by_engine.items():
        # Only names that this client knows become paths.
        for name in (each for each in file_names(engine) if each in launch.files):
            files[name] = client.of_job("GET", job_id, f"/files/{name}").text
        if not launch.files:
            # An older server has one file for each engine.
            files[ENGINES[engine].file_name] = client.best_config(job_id, engine)
    files["report.html"] = client.of_job("GET", job_id, "/report").text
    # Last, so that whoever sees it finds the files that it names.
    files["result.json"] = result.model_dump_json(indent=2) + "\n"
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        write_atomically(folder / name, text)
    return result
