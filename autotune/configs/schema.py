"""Defines a small language for a library's keys, and the check of a file against it."""

import difflib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, TypeAdapter, ValidationError

from autotune.configs.findings import Finding, Level, finding, quoted
from autotune.configs.paths import Data

AUTO = "auto"


@dataclass(frozen=True)
class Value:
    """Values follow pydantic's lax rules, as in DeepSpeed: 2e8 and "4" are whole numbers, and "true" is true."""

    annotation: Any
    wanted: str
    level: Level = "error"
    """A value of another kind is reported at this level."""

    @cached_property
    def adapter(self) -> TypeAdapter[Any]:
        return TypeAdapter(self.annotation)

    @property
    def or_null(self) -> "Value":
        return Value(self.annotation | None, self.wanted, self.level)


@dataclass(frozen=True)
class Block:
    keys: Mapping[str, "Value | Block"]
    unknown: Level | None = "error"
    """This is `error` if the library refuses other keys, `warning` if it ignores them, and None if any may be valid."""
    nullable: bool = False
    retired: Mapping[str, tuple[Level, str]] = field(default_factory=dict)
    """These are keys that other releases or tools read, with what to say of each."""
    vital: tuple[str, ...] = ()
    """These are keys whose misspelling loses the sharding."""
    drops_auto: bool = False
    """The library takes "auto" as the default, for any key."""

    def places(self, prefix: str = "") -> Iterator[tuple[str, str]]:
        for key, kind in self.keys.items():
            yield key, prefix + key
            if isinstance(kind, Block):
                yield from kind.places(f"{prefix}{key}.")


def one_of(*choices: Any, case: Any = None) -> Value:
    """`case` is str.lower or str.upper, where the library applies it first."""
    annotation: Any = Literal[choices]
    if case:
        annotation = Annotated[annotation, BeforeValidator(lambda value: case(str(value)))]
    return Value(annotation, f"one of {', '.join(map(str, choices))}")


def each(kind: Value, names: str) -> dict[str, Value]:
    return dict.fromkeys(names.split(), kind)


ANY = Value(Any, "anything")
FLAG = Value(bool, "true or false")
TEXT = Value(str, "text")
NUMBER = Value(Annotated[float, Field(ge=0, allow_inf_nan=False)], "a number of 0 or more")
SHARE = Value(Annotated[float, Field(ge=0, le=1)], "a number from 0 to 1")
INTEGER = Value(int, "a whole number")
SIZE = Value(Annotated[int, Field(ge=0)], "a whole number of 0 or more")
COUNT = Value(Annotated[int, Field(ge=1)], "a whole number of 1 or more")
STAGE = Value(Annotated[int, Field(ge=0, le=3)], "0, 1, 2 or 3")
NAMES = Value(str | list[str], "a name or a list of names")
OPEN = Block({}, unknown=None)


@dataclass
class Sieve:
    """Keeps the known keys that have valid values, as the library would see them, and reports the rest."""

    root: Block
    library: str
    autos: tuple[str, ...] = ()
    """These are paths where a trainer fills in "auto"."""
    findings: list[Finding] = field(default_factory=list)

    def sift(self, data: Data, block: Block | None = None, prefix: str = "") -> Data:
        block, kept = block or self.root, {}
        for key, value in data.items():
            path, kind = prefix + key, block.keys.get(key)
            if key in block.retired:
                level, predicate = block.retired[key]
                # A switch that is off loses nothing by being ignored.
                level = "advice" if level == "warning" and value is False and kind is None else level
                self._say(level, path, predicate)
            if value == AUTO and path in self.autos:
                kept[key] = value
            elif kind is None:
                if block.unknown is None:
                    kept[key] = value
                elif key not in block.retired:
                    self._unknown(key, path, block)
            elif isinstance(kind, Value):
                kept |= self._value(key, path, value, kind, block)
            elif isinstance(value, dict):
                kept[key] = self.sift(value, kind, f"{path}.")
            elif not (value is None and kind.nullable):
                first = next(iter(kind.keys), None)
                example = f", such as {quoted({first: value})}" if first and not isinstance(value, list | None) else ""
                self._say("error", path, f"is {quoted(value)}, but must be a mapping of settings{example}")
        return kept

    def _say(self, level: Level, path: str, predicate: str) -> None:
        self.findings.append(finding(level, path, predicate))

    def _value(self, key: str, path: str, value: Any, kind: Value, block: Block) -> Data:
        if value == AUTO and block.drops_auto:
            filled = [each.rpartition(".")[2] for each in self.autos if each.endswith(f"_{key}")]
            fix = f"rename it to {filled[0]}" if filled else f"give {kind.wanted}, or remove it"
            self._say("warning", path, f'is "auto", which nothing fills in, so Trainer and accelerate stop; {fix}')
            return {}
        try:
            return {key: kind.adapter.validate_python(value)}
        except ValidationError as error:
            fix = ""
            if error.errors()[0]["type"] == "int_from_float":
                fix = f"; use {int(value)}"
            elif path in self.autos and isinstance(value, str):
                fix = ', or exactly "auto"'
            elif isinstance(value, bool) and kind.wanted.startswith("one of"):
                fix = "; put a word such as no in quotes"
            self._say(kind.level, path, f"is {quoted(value)}, but must be {kind.wanted}{fix}")
            return {}

    def _unknown(self, key: str, path: str, block: Block) -> None:
        level = block.unknown or "warning"
        effect = f"so {self.library} {'refuses the file' if level == 'error' else 'silently ignores it'}"
        near = difflib.get_close_matches(key.lower(), block.keys, n=1, cutoff=0.7)
        homes = [place for name, place in self.root.places() if name == key]
        if homes:
            meant, problem = key, f"is in the wrong place, {effect}; move it to {' or '.join(homes[:2])}"
        elif near:
            meant, problem = near[0], f"is not a known key, {effect}; rename it to {near[0]}"
        else:
            meant, problem = key, f"is not a known key, {effect}; remove it"
        if meant in block.vital:
            level = "error"
        elif level == "warning" and (key.startswith(("_", "#", "/")) or "comment" in key):
            level = "advice"
        self._say(level, path, problem)
