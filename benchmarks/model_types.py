"""Probes every causal model type of transformers, from its default config cut to two blocks.

python -m benchmarks.model_types [TYPE ...]
"""

import contextlib
import io
import json
import sys
import warnings
from collections import Counter
from typing import Any

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from autotune.errors import BadInput
from autotune.jobs.parse import parse_job
from autotune_worker.probe import probe_model
from autotune_worker.training.models import AUTO_CLASSES, make_config

_BLOCKS = 2
_DEPTHS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers", "encoder_layers", "depth")


def cut(config: dict[str, Any]) -> dict[str, Any]:
    """Return the config with two blocks, and with two entries in each list that has one for each block."""
    depths = {config[key] for key in _DEPTHS if isinstance(config.get(key), int)}
    shorter = {
        key: value[:_BLOCKS] for key, value in config.items() if isinstance(value, list) and len(value) in depths
    }
    inner = {key: cut(value) for key, value in config.items() if isinstance(value, dict)}
    if by_block := config.get("per_layer_config"):
        inner["per_layer_config"] = {block: each for block, each in by_block.items() if int(block) < _BLOCKS}
    return config | inner | shorter | {key: _BLOCKS for key in _DEPTHS if isinstance(config.get(key), int)}


def verdict(name: str) -> tuple[str, str]:
    try:
        config = cut(json.loads(transformers.CONFIG_MAPPING[name]().to_json_string(use_diff=False)))
    except Exception:
        config = {"model_type": name}
    try:
        facts = probe_model(parse_job({"model": {"config": config}, "training": {"seq_len": 16, "global_batch": 1}}))
    except BadInput as error:
        return "refused", error.message[:150]
    except Exception as error:
        return "traceback", repr(error)[:150]
    with torch.device("meta"):
        own = AUTO_CLASSES[facts.kind].from_config(make_config(facts.config))
    expected = own.num_parameters()
    return ("exact", "") if facts.parameters == expected else ("wrong", f"{facts.parameters} for {expected}")


def main() -> None:
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    tally: Counter[str] = Counter()
    for name in sys.argv[1:] or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            kind, detail = verdict(name)
        tally[kind] += 1
        if detail:
            print(f"{name}: {kind}: {detail}", flush=True)
    print(", ".join(f"{count} {kind}" for kind, count in tally.most_common()))


if __name__ == "__main__":
    main()
