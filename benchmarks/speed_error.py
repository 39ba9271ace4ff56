"""The speed that is estimated with no GPU, against the H100's recordings and against published runs.

python -m benchmarks.speed_error [--published FOLDER]     FOLDER holds llm-foundry's table, llmfoundry_mpt_fsdp.csv
"""

import argparse
import csv
import json
import statistics
from collections.abc import Iterator
from pathlib import Path

from autotune.cards.assumed import described_machine
from autotune.cost.speed import LIKELY_RANGE
from autotune.facts import Facts, ModelFacts
from autotune.knobs import Config
from autotune.report.plan import on_cluster
from autotune.search.candidates import Candidates
from benchmarks import published, switches
from benchmarks.replay import Sweep
from benchmarks.rig import DATA

Pairs = list[tuple[float, float]]
"""Each pair is an estimate and the measured speed."""
_LENGTHS = ("2048", "8192")


def recorded() -> Iterator[tuple[str, Pairs]]:
    for sweep in map(Sweep, sorted(DATA.glob("sweep-*.json"))):
        candidates = Candidates(sweep.job, sweep.facts)
        ran = (config for config, outcome in sweep.first.items() if outcome.state == "ok")
        yield (
            f"sweep {sweep.name}",
            [(candidates[config].tokens_per_s, sweep.first[config].tokens_per_s or 0) for config in ran],
        )
    for file in sorted(DATA.glob("switches-*.json")):
        recording, name = json.loads(file.read_text()), file.stem.removeprefix("switches-")
        candidates = Candidates(switches.job_of(name), Facts(**recording["facts"]))
        runs = (run for run in recording["runs"] if run["outcome"]["state"] == "ok")
        yield (
            f"switches {name}",
            [(candidates[Config(**run["config"])].tokens_per_s, run["outcome"]["tokens_per_s"]) for run in runs],
        )


def published_pairs(folder: Path) -> dict[str, Pairs]:
    """Their runs use a fused loss and FSDP1, for which the chunked loss and FSDP2 stand."""
    from autotune_worker.probe import probe_model

    with (folder / "llmfoundry_mpt_fsdp.csv").open(newline="") as file:
        rows = [row for row in csv.DictReader(file) if row["precision"].endswith("bf16") and row["seq_len"] in _LENGTHS]
    probed: dict[tuple[str, ...], ModelFacts] = {}
    found: dict[str, Pairs] = {}
    for row in rows:
        ranks = int(row["n_gpus"])
        job = on_cluster(published.job_of(row).changed("hardware", emulate=None), row["gpu"], ranks, None)
        if (key := (row["d_model"], row["n_layers"], row["seq_len"])) not in probed:
            probed[key] = probe_model(job)
        config = Config(
            engine="fsdp",
            stage=3 if row["sharding"] == "FULL_SHARD" else 2,
            micro_batch=int(row["micro_batch"]),
            grad_accum=int(row["grad_accum"]),
            activation_checkpointing=row["act_ckpt"] == "True",
        ).model_copy(update={"fused_loss": "chunked"})
        estimate = Candidates(job, Facts(model=probed[key], machine=described_machine(job)))[config].tokens_per_s
        found.setdefault(f"published {row['gpu']}", []).append((estimate / ranks, float(row["tokens_per_s_per_gpu"])))
    return found


def report(name: str, pairs: Pairs) -> None:
    ratios = sorted(measured / estimate for estimate, measured in pairs)
    error = statistics.median(abs(estimate / measured - 1) for estimate, measured in pairs)
    held = statistics.mean(LIKELY_RANGE[0] <= ratio <= LIKELY_RANGE[1] for ratio in ratios)
    first = max(pairs)[1] / max(measured for _, measured in pairs)
    print(
        f"{name:24}{len(pairs):4} runs, median error {error:6.1%}, measured {ratios[0]:.2f} to {ratios[-1]:.2f} of it, "
        f"{held:4.0%} in the range" + f", first choice {first:.1%} of the best" * (not name.startswith("published"))
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--published", type=Path)
    folder = parser.parse_args().published
    for name, pairs in (*recorded(), *(published_pairs(folder).items() if folder else ())):
        report(name, pairs)


if __name__ == "__main__":
    main()
