"""Speed and memory of chosen configs with kernels and partial checkpointing, beside the estimate.

python -m benchmarks.switches --record [CASE ...]    # on a GPU: measure, then compare
python -m benchmarks.switches                        # anywhere: compare today's estimate with the recording
"""

import argparse
import json
import statistics
from pathlib import Path
from typing import Any

from autotune.cost.memory import estimate
from autotune.facts import Facts
from autotune.knobs import Config
from autotune.spec import Job
from benchmarks.rig import DATA, EXAMPLES, Rig, brief, choose, read_job, save

BLOCKS, MODEL, LAYERS = {"compile": "blocks"}, {"compile": "model"}, {"fused_layers": True}
LIGER, CHUNKED = {"fused_loss": "liger"}, {"fused_loss": "chunked"}
CHECKPOINT, SYNC = {"activation_checkpointing": True}, {"sync_each_micro_batch": True}
Run = tuple[str, int, int, dict[str, Any]]

# name: (example, changes to its training, [(engine, stage, micro-batch, other knobs)])
CASES: dict[str, tuple[str, dict[str, Any], list[Run]]] = {
    "gpt-345m": (
        "gpt-345m",
        {},
        [
            ("fsdp", 2, 16, {}),
            ("fsdp", 2, 16, {"expandable_segments": True}),
            ("fsdp", 2, 32, MODEL),
            ("fsdp", 2, 32, BLOCKS | CHUNKED),
        ],
    ),
    "qwen3-0.6b": (
        "qwen3-0.6b",
        {},
        [
            ("fsdp", 2, 16, BLOCKS | LIGER),
            ("fsdp", 2, 16, BLOCKS | LIGER | LAYERS),
            ("fsdp", 2, 16, BLOCKS | CHUNKED),
            ("deepspeed", 1, 16, LIGER | LAYERS | CHECKPOINT | {"checkpoint_every": 2}),
            ("deepspeed", 1, 16, LIGER | CHECKPOINT | {"offload_activations": True}),
        ],
    ),
    "llama3-8b": ("llama3-8b", {}, [("fsdp", 3, 1, BLOCKS | CHUNKED | SYNC)]),
    "llama3-8b-32k": (
        "llama3-8b",
        {"seq_len": 32768, "global_batch": 8},
        [
            ("fsdp", 3, 1, BLOCKS | CHUNKED | CHECKPOINT),
            ("fsdp", 3, 1, BLOCKS | CHUNKED | CHECKPOINT | {"checkpoint_blocks": 24}),
        ],
    ),
}


def job_of(name: str) -> Job:
    example, training, _ = CASES[name]
    return read_job(EXAMPLES / f"{example}.yaml").changed("training", **training).changed("search", edits=True)


def record(name: str, rig: Rig, data: Path) -> None:
    candidates, runs = rig.probe(job_of(name)), []
    for engine, stage, micro_batch, knobs in CASES[name][2]:
        config = Config(**choose(candidates, engine, stage, micro_batch, **knobs).knobs | knobs)
        runs.append({"config": config.model_dump(), "outcome": brief(rig.run(candidates, config, whole_steps=True))})
        save(data / f"switches-{name}.json", {"facts": candidates.facts.model_dump(mode="json"), "runs": runs})


def errors(data: Path = DATA) -> list[float]:
    """Print each recorded run, and return the estimate's relative errors."""
    found = []
    for name in (each for each in CASES if (data / f"switches-{each}.json").exists()):
        recording = json.loads((data / f"switches-{name}.json").read_text())
        job, facts = job_of(name), Facts(**recording["facts"])
        for config, outcome in ((Config(**run["config"]), run["outcome"]) for run in recording["runs"]):
            figures = outcome["state"]
            if figures == "ok":
                found.append(estimate(config, job, facts).allocated_gib / outcome["allocated_gib"] - 1)
                figures = (
                    f"{outcome['tokens_per_s']:9,.0f} tokens/s{outcome['allocated_gib']:7.2f} GiB{found[-1]:+8.1%}"
                )
            print(f"{name:15}{config.label:85}{figures}")
    return [abs(each) for each in found]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--record", nargs="*", choices=list(CASES), metavar="CASE")
    parser.add_argument("--data", type=Path, default=DATA)
    arguments = parser.parse_args()
    if arguments.record is not None:
        rig = Rig()
        for name in arguments.record or CASES:
            record(name, rig, arguments.data)
    found = errors(arguments.data)
    print(f"{len(found)} configs: median error {statistics.median(found):.1%}, worst {max(found):.1%}")


if __name__ == "__main__":
    main()
