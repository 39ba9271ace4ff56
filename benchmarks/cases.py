"""Runs example jobs as `autotune run` does, but on one server and worker, so that the imports are paid once.

python -m benchmarks.cases --record examples/llama-7b.yaml examples/llama-7b-lora.yaml
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

from autotune.jobs.loading import load_job
from autotune.local.outputs import OutputFolder
from autotune.local.run import prepare, run_to_folder, serving
from autotune.result import Result
from autotune.trial import MEMORY_FAILURES
from benchmarks.rig import DATA, read_job, save


def record(paths: list[Path], data: Path, out: Path) -> None:
    started = time.time()
    # The one worker offers Colossal-AI if this job asks for it.
    local = prepare(max(paths, key=lambda path: "colossalai" in read_job(path).engines), 1)
    with serving(local, folder := OutputFolder(out), (), fresh=True) as service:
        while not service.client.workers():
            service.check()
            time.sleep(0.1)
        start_up_s = time.time() - started
        for path in paths:
            began, job = time.time(), load_job(path, local.default_device)
            result = run_to_folder(service, local, job, folder, f"{path.stem}/")
            # Each job is charged the start-up, as if it had run alone.
            seconds = round(time.time() - began + start_up_s, 1)
            kept = result.model_dump(mode="json", exclude={"files": True, "trials": {"__all__": {"log_tail"}}})
            save(data / f"job-{path.stem}.json", {"seconds": seconds, "result": kept})


def report(path: Path, data: Path) -> None:
    recording = json.loads((data / f"job-{path.stem}.json").read_text())
    result = Result(**recording["result"])
    searched = [trial for trial in result.trials if trial.purpose == "search"]
    failed = sum(trial.state in MEMORY_FAILURES for trial in searched)
    print(f"\n{result.name}: {result.state}, {result.stop_reason}, {recording['seconds']} s, ", end="")
    print(f"{len(searched)} search trials, {failed} out of memory\n{result.explanation}")
    for best in result.best_by_engine.values():
        ratio = f", {best.speed / result.baseline.speed:.2f}x" if result.baseline and result.baseline.speed else ""
        print(f"  {best.config.label} {best.config.details}: {best.speed:,.0f} tokens/s{ratio}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="+", type=Path)
    parser.add_argument("--record", action="store_true", help="Run them, rather than report the recordings.")
    parser.add_argument("--data", type=Path, default=DATA)
    parser.add_argument("--out", type=Path, help="Keep the jobs' files and database here.")
    arguments = parser.parse_args()
    if arguments.record:
        with tempfile.TemporaryDirectory() as scratch:
            record(arguments.jobs, arguments.data, arguments.out or Path(scratch))
    for path in arguments.jobs:
        report(path, arguments.data)


if __name__ == "__main__":
    main()
