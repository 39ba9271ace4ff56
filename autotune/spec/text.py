"""Turns the text of a job file into plain data, refusing whatever could be read in two ways."""

import json
import re
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import yaml

from autotune.errors import BadInput

MAX_BYTES = 1_000_000


class _Loader(yaml.SafeLoader):
    """Reads numbers as YAML 1.2 does. In 1.1, `1e-5` is text, `0512` is 330 and `1:30` is 90."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        _refuse_repeats([(key.value, None) for key, _ in node.value if isinstance(key, yaml.ScalarNode)])
        for key, value in node.value:
            # A command's words stay as they were typed: `no` is not false there, nor `1.10` a number.
            for word in value.value if key.value == "command" and isinstance(value, yaml.SequenceNode) else ():
                word.tag = f"{_TAG}str" if isinstance(word, yaml.ScalarNode) else word.tag
        return super().construct_mapping(node, deep)

    def compose_node(self, parent: Any, index: Any) -> Any:
        # Merge keys copy what an alias names, so a few nested aliases can take hours to expand.
        if self.check_event(yaml.AliasEvent):
            self.aliases += 1
            if self.aliases > 20:
                raise ValueError("it uses more than 20 aliases")
        return super().compose_node(parent, index)

    aliases = 0


_TAG = "tag:yaml.org,2002:"
_Loader.yaml_implicit_resolvers = {
    first: [(tag, pattern) for tag, pattern in resolvers if tag.removeprefix(_TAG) in ("bool", "null", "merge")]
    for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
}
_Loader.add_implicit_resolver(f"{_TAG}int", re.compile(r"[-+]?[0-9]+(_[0-9]+)*$"), list("-+0123456789"))
_Loader.add_implicit_resolver(
    f"{_TAG}float", re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?$"), list("-+.0123456789")
)
_Loader.add_constructor(f"{_TAG}int", lambda _, node: int(node.value))


def _refuse_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"the key {key} appears twice; keep one")
        found[key] = value
    return found


def parse_text(text: str, source: str, *, is_json: bool) -> Any:
    if not text.strip():
        raise BadInput("job", f"{source} is empty; a job needs model, training.seq_len and training.global_batch")
    try:
        return json.loads(text, object_pairs_hook=_refuse_repeats) if is_json else yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        where = f"line {error.problem_mark.line + 1}" if error.problem_mark else "its start"
        raise BadInput("job", f"{source} is not valid YAML at {where}: {error.problem}") from None
    except RecursionError:
        raise BadInput("job", f"{source} is nested too deeply") from None
    except (yaml.YAMLError, ValueError) as error:
        raise BadInput("job", f"{source} is not valid {'JSON' if is_json else 'YAML'}: {error}") from None


def read_document(path: Path) -> Any:
    """Return the data in a .json file, or in YAML under any other name."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise BadInput("job", f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise BadInput("job", f"{path} is not UTF-8 text; save it as UTF-8") from None
    if len(text) > MAX_BYTES:
        raise BadInput("job", f"{path} is larger than {MAX_BYTES:,} bytes, the limit for a job file")
    return parse_text(text, str(path), is_json=path.suffix.lower() == ".json")
