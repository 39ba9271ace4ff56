"""Takes apart emulation's lag behind the published run of experts, by the operators of one micro-batch.

python -m benchmarks.published_operators --record FOLDER    # on a GPU; the folder is that of benchmarks.published
python -m benchmarks.published_operators                    # anywhere: print the recording
"""

import json
import re
from collections import Counter
from pathlib import Path
from typing import Any
from unittest.mock import patch

from autotune.protocol import Assignment
from autotune_worker.launch.rank import Rank
from autotune_worker.launch.spec import LaunchSpec
from benchmarks.published import as_published, chosen_runs, record_and_report
from benchmarks.published_runs import Run
from benchmarks.rig import Rig, brief

_KINDS = {
    "matrix products": r"mm$",
    "attention": r"attention",
    "sorting, gathering and masking tokens": r"index|sort|gather|scatter|masked_fill|histc|repeat",
    "other operators": r"",
}


def trial(rank: Rank, assignment: Assignment) -> dict[str, Any]:
    """Return the outcome, and the GPU's seconds in each operator during the timed step."""
    import torch

    from autotune_worker import tasks
    from autotune_worker.training.timing import Loop

    profile, timed = torch.profiler.profile(), Loop._time

    def profiled(loop: Loop) -> None:
        with profile:
            timed(loop)

    with patch.object(Loop, "_time", profiled):
        outcome = tasks.trial(rank, assignment)
    operators = (each for each in profile.key_averages() if each.key.startswith("aten::"))
    seconds = {each.key: round(each.self_device_time_total / 1e6, 4) for each in operators}
    return {"outcome": brief(outcome), "operators_s": {name: spent for name, spent in seconds.items() if spent}}


def measure(run: Run, rig: Rig) -> dict[str, Any]:
    job, config = as_published(run)
    job = job.changed("training", global_batch=config.micro_batch * job.hardware.ranks)
    candidates, config = rig.probe(job), config.model_copy(update={"grad_accum": 1, "sync_each_micro_batch": None})
    assignment = rig.assignment(candidates, config, min_steps=1, min_seconds=0)
    spec = LaunchSpec("benchmarks.published_operators:trial", assignment, emulating=candidates.links)
    profiled: dict[str, Any] = rig.outcomes(spec)[0]
    return profiled | {"published_s": config.micro_batch * job.training.seq_len / run.tokens_per_s}


def with_experts(folder: Path) -> list[Run]:
    return [run for run in chosen_runs(folder) if run.config.expert_parallel]


def report(file: Path) -> None:
    for run in json.loads(file.read_text())["runs"]:
        outcome, spent = run["outcome"], Counter[str]()
        for name, seconds in run["operators_s"].items():
            spent[next(kind for kind, pattern in _KINDS.items() if re.search(pattern, name))] += seconds
        spent["all-to-all"] = sum(each["link_s"] for each in outcome["collectives"] if each["kind"] == "all_to_all")
        print(f"A micro-batch takes {outcome['step_s'][0]:.2f} s, and {run['published_s']:.2f} s as published")
        for kind, seconds in spent.most_common():
            print(f"  {kind:40}{seconds:5.2f} s")


if __name__ == "__main__":
    record_and_report(__doc__, "published-operators.json", with_experts, measure, report)
