"""Emulates FSDP runs that MosaicML published with llm-foundry (scripts/train/benchmarking, Apache-2.0), on one H100.

python -m benchmarks.published --record FOLDER      a folder that holds that table as llmfoundry_mpt_fsdp.csv
"""

import argparse
import csv
import json
from pathlib import Path
from typing import Any

from autotune.jobs.parse import parse_job
from autotune.spec import Job
from benchmarks.rig import DATA, Rig, brief, choose, save

Row = dict[str, str]
SIZES = ("760m", "1b", "3b", "7b", "13b", "30b")
_VOCABULARY = 50_368
# The table does not give them. These are usual for NVLink 4, and for eight 400 Gbit/s adapters a node.
_LINKS = {"intra_node_gb_per_s": 300, "inter_node_gb_per_s": 300}


def chosen_rows(folder: Path, sizes: list[str]) -> list[Row]:
    """For each size, the run at length 2048 with the smallest micro-batch, on the fewest GPUs."""
    with (folder / "llmfoundry_mpt_fsdp.csv").open(newline="") as file:
        rows = [row for row in csv.DictReader(file) if (row["table"], row["seq_len"]) == ("H100 80GB BF16", "2048")]
    rows.sort(key=lambda row: (int(row["micro_batch"]), int(row["n_gpus"])))
    return [next(row for row in rows if row["model"] == size) for size in sizes]


def job_of(row: Row) -> Job:
    """MPT with learned positions is a GPT-2 without dropout. transformers' own MPT has no fused attention."""
    shape = {"n_embd": int(row["d_model"]), "n_layer": int(row["n_layers"]), "n_head": int(row["n_heads"])}
    config = {"model_type": "gpt2", **shape, "n_positions": int(row["seq_len"]), "vocab_size": _VOCABULARY}
    config |= {"activation_function": "gelu", **dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0)}
    return parse_job(
        {
            "model": {"config": config},
            "training": {"seq_len": int(row["seq_len"]), "global_batch": int(row["global_batch"])},
            "hardware": {"nodes": int(row["n_gpus"]) // 8, "devices_per_node": 8, "emulate": _LINKS},
            "search": {"headroom": 0},
        }
    )


def record(rows: list[Row], file: Path) -> None:
    rig = Rig()
    runs: list[dict[str, Any]] = []
    for row in rows:
        candidates = rig.probe(job_of(row))
        knobs = {"activation_checkpointing": row["act_ckpt"] == "True", "sync_each_micro_batch": True}
        stage = 3 if row["sharding"] == "FULL_SHARD" else 2
        kept = {key: row[key] for key in ("model", "n_gpus", "n_params", "tokens_per_s_per_gpu")}
        run: dict[str, Any] = {**kept, "parameters": candidates.facts.model.parameters, "attempts": []}
        runs.append(run)
        # If the published micro-batch does not fit, the next smaller one still gives a speed.
        for micro_batch in sorted(m for m in candidates.space.accumulations if m <= int(row["micro_batch"]))[::-1]:
            config = choose(candidates, "fsdp", stage, micro_batch, shard_group_size=int(row["n_gpus"]), **knobs)
            outcome, memory = rig.run(candidates, config, min_steps=1), candidates[config].memory
            estimate = {"peak_gib": memory.peak_memory_gib, "logits_gib": memory.terms.get("logits", 0)}
            run["attempts"].append({"label": config.label, **estimate, "outcome": brief(outcome)})
            save(file, {"limit_gib": candidates.limit_gib, "runs": runs})
            if outcome.state != "out_of_memory":
                break


def report(file: Path) -> None:
    print("| Model | GPUs | Same parameters | Config | Outcome | Published | Emulated | Error | Exposed |")
    for run in json.loads(file.read_text())["runs"]:
        for attempt in run["attempts"]:
            outcome, published = attempt["outcome"], int(run["tokens_per_s_per_gpu"])
            cells = [run["model"], run["n_gpus"], run["parameters"] == int(run["n_params"]), attempt["label"]]
            if outcome["state"] == "ok":
                speed = outcome["tokens_per_s"] / int(run["n_gpus"])
                cells += [f"{outcome['peak_memory_gib']:.1f} GiB", f"{published:,}", f"{speed:,.0f}"]
                cells += [f"{speed / published - 1:+.0%}", f"{outcome.get('exposed_s', 0) / outcome['step_s'][0]:.0%}"]
            else:
                cells += [
                    f"{outcome['state']}: estimated {attempt['peak_gib']:.1f}, logits {attempt['logits_gib']:.1f}"
                ]
            print(f"| {' | '.join(map(str, cells))} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--record", type=Path, metavar="FOLDER")
    parser.add_argument("--sizes", nargs="+", default=SIZES)
    parser.add_argument("--data", type=Path, default=DATA)
    arguments = parser.parse_args()
    if arguments.record:
        record(chosen_rows(arguments.record, arguments.sizes), arguments.data / "published.json")
    report(arguments.data / "published.json")


if __name__ == "__main__":
    main()
