"""Reads the examples for SFT or DPO in checkouts of TRL, Axolotl and LLaMA-Factory.

python -m benchmarks.trainer_examples FOLDER...

A YAML file under a checkout's `examples` counts if it names a model and a data set, and no key asks for another task
than SFT or DPO. How it trains makes no difference, so every optimizer, backend and layout counts. It is read if
`autotune job` makes a valid job of it. No model is looked up.
"""

import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

import yaml

import autotune

_MODELS = ("base_model", "model_name_or_path", "model")
_DATA = ("datasets", "dataset", "dataset_name", "train_dataset")
_OTHER_TASKS = ("pretraining_dataset", "reward_model", "process_reward_model", "do_predict")


def does_sft_or_dpo(data: Any) -> bool:
    if not (isinstance(data, dict) and any(map(data.get, _MODELS)) and any(map(data.get, _DATA))):
        return False
    return (data.get("rl") or data.get("stage") or "sft") in ("sft", "dpo") and not any(map(data.get, _OTHER_TASKS))


def examples(folder: Path) -> list[Path]:
    files = sorted(path for path in (folder / "examples").rglob("*") if path.suffix in (".yaml", ".yml"))
    return [path for path in files if does_sft_or_dpo(yaml.safe_load(path.read_text()))]


def refusals(paths: list[Path]) -> dict[str, list[Path]]:
    """Return the files that are not read, by the key that the error names."""
    refused = defaultdict(list)
    for path in paths:
        try:
            autotune.job_of(path)
        except autotune.BadInput as error:
            refused[error.field].append(path)
    return refused


def _share(read: int, count: int) -> str:
    return f"{read} of {count} read ({read / max(count, 1):.1%})"


def main() -> None:
    all_read = all_counted = 0
    for folder in map(Path, sys.argv[1:]):
        refused = refusals(paths := examples(folder))
        read = len(paths) - sum(map(len, refused.values()))
        print(f"{folder.name}: {_share(read, len(paths))}")
        for key, files in sorted(refused.items(), key=lambda each: -len(each[1])):
            print(f"  {len(files):3} {key}: {', '.join(path.name for path in files)}")
        all_read, all_counted = all_read + read, all_counted + len(paths)
    print(f"all: {_share(all_read, all_counted)}")


if __name__ == "__main__":
    main()
