"""Reads a model's config.json from a folder or from the Hugging Face hub. No weights are fetched."""

from pathlib import Path
from typing import Any

from autotune.errors import BadInput
from autotune.spec import read_document


def read_config(path: Path) -> dict[str, Any]:
    try:
        config = read_document(path)
    except BadInput as error:
        raise BadInput("model.hf", f"model.hf: {error}") from None
    if not isinstance(config, dict) or "model_type" not in config:
        raise BadInput("model.hf", f"model.hf: {path} has no model_type; name a transformers model, not an adapter")
    return config


def fetch_config(hub_id: str) -> dict[str, Any]:
    """Fetch a config.json with this user's own login and cache."""
    # Imported late, since most commands never need it.
    from huggingface_hub import hf_hub_download

    try:
        path = hf_hub_download(hub_id, "config.json")
    except Exception as error:  # the hub client's errors share no base class
        cause = " ".join(str(error).split())[:200]
        raise BadInput(
            "model.hf",
            f"model.hf is {hub_id}, whose config.json could not be fetched ({cause}); "
            "check the name and your login, or give model.config",
        ) from None
    return read_config(Path(path))
