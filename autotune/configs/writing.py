"""Writes data back into the text that it came from, so that a diff shows only what changed."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import yaml

from autotune.configs.paths import Data
from autotune.configs.text import Document

_SPACE = re.compile(r"[\s:,]*")
_DECODER = json.JSONDecoder()


def json_text(data: Data, original: Document | None) -> str:
    """Return strict JSON, which every loader reads."""
    if not (original and original.syntax == "json" and original.data):
        return json.dumps(data, indent=2) + "\n"
    text = original.text
    start, end = text.index("{"), text.rindex("}") + 1
    return text[:start] + _json_value(text[start:end], original.data, data) + text[end:]


def _same(old: Any, new: Any) -> bool:
    return bool(old == new) and isinstance(old, bool) == isinstance(new, bool)


def _json_members(text: str) -> Iterator[tuple[str, int, int, int]]:
    """Yield each key of an object, with where the key starts, and where its value starts and ends."""

    def skip(position: int) -> int:
        return _SPACE.match(text, position).end()  # type: ignore[union-attr]

    start = skip(1)
    while text[start] != "}":
        key, after = _DECODER.raw_decode(text, start)
        _, end = _DECODER.raw_decode(text, middle := skip(after))
        yield key, start, middle, end
        start = skip(end)


def _json_value(text: str, old: Any, new: Any) -> str:
    if _same(old, new):
        return text
    if not (old and new and isinstance(old, dict) and isinstance(new, dict)):
        return json.dumps(new)
    spans = {key: span for key, *span in _json_members(text)}
    opening, closing = text[1 : min(spans.values())[0]], text[max(spans.values())[2] : -1]
    gap, before, previous_end = opening if "\n" in opening else " ", {}, 1
    members: list[str] = []
    for key, (start, _, end) in spans.items():
        before[key], previous_end = text[previous_end:start].rpartition(",")[2], end
    for key, value in new.items():
        if key in spans:
            start, middle, end = spans[key]
            member = text[start:middle] + _json_value(text[middle:end], old[key], value)
        else:
            member = f"{json.dumps(key)}: {json.dumps(value)}"
        members.append(((before.get(key) or gap) if members else opening) + member)
    return "{" + ",".join(members) + closing + "}"


def yaml_text(data: Data, original: Document | None) -> str:
    if original and original.syntax == "yaml" and original.data:
        if original.data == data:
            return original.text
        lines = (original.text.rstrip("\r\n") + "\n").splitlines(keepends=True)
        text = "".join(_yaml_block(lines, yaml.compose(original.text), original.data, data, 0, len(lines)))
        try:
            # Anchors and flow style do not survive editing by the line.
            if yaml.safe_load(text) == data:
                return text
        except yaml.YAMLError:
            pass
    return _dumped(data, "")


def _dumped(data: Data, margin: str) -> str:
    text = yaml.safe_dump(data, sort_keys=False, allow_unicode=True, width=1000)
    return "".join(margin + line for line in text.splitlines(keepends=True))


def _yaml_block(lines: list[str], node: Any, old: Data, new: Data, start: int, end: int) -> Iterator[str]:
    """Rewrite lines `start` to `end`, which hold this mapping. Comments between its keys stay."""
    starts = [key.start_mark.line for key, _ in node.value]
    margin = " " * node.value[0][0].start_mark.column
    yield from lines[start : starts[0]]
    for (name, inner), first, last in zip(node.value, starts, [*starts[1:], end], strict=True):
        key = name.value
        if key in new and _same(old.get(key), new[key]):
            yield from lines[first:last]
        elif all(each and isinstance(each, dict) for each in (old.get(key), new.get(key))) and not inner.flow_style:
            yield from _yaml_block(lines, inner, old[key], new[key], first, last)
        else:
            text = _dumped({key: new[key]}, margin) if key in new else ""
            ends_here = inner.end_mark.line == first and text.count("\n") == 1
            # What follows a value on its line is its comment.
            yield text[:-1] + lines[first][inner.end_mark.column :] if ends_here else text
            yield from (line for line in lines[first + 1 : last] if line.lstrip()[:1] in ("", "#"))
    if added := {key: value for key, value in new.items() if key not in old}:
        yield _dumped(added, margin)


@dataclass(frozen=True)
class Export:
    """The user downloads this file."""

    name: str
    data: Data
    original: Document | None = None
    """It is written into the text of this file of the user's."""
    before: Data | None = None
    """It was made from these settings of the user's."""

    @property
    def text(self) -> str:
        return (yaml_text if self.name.endswith((".yaml", ".yml")) else json_text)(self.data, self.original)
