"""The files of a result."""

from pathlib import Path

from autotune.client import Client
from autotune.engines import ENGINES
from autotune.files import write_atomically
from autotune.result import Result

FILE_NAMES = ("result.json", "report.html", *(engine.file_name for engine in ENGINES.values()))


def write_outputs(client: Client, job_id: str, folder: Path) -> Result:
    result = client.result(job_id)
    files = {ENGINES[engine].file_name: client.best_config(job_id, engine) for engine in result.best_by_engine}
    files["report.html"] = client.of_job("GET", job_id, "/report").text
    # Last, so that whoever sees it finds the files that it names.
    files["result.json"] = result.model_dump_json(indent=2) + "\n"
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        write_atomically(folder / name, text)
    return result
